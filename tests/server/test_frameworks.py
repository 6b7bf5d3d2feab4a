"""Real frameworks' ordinary tool loops, unchanged, are one segment."""

import asyncio

import pytest

from tests.episodes.scripted import add, call
from tests.server.scripted_endpoint import chat_format

TURNS = [
    "<think>\nhm\n</think>\n\nFirst. \n" + call(arguments='{"a":1,"b":2}') + "\n" + call(),
    call(arguments='{"b": 3, "a": 3}'),
    "It is 6.",
]


def with_agents_sdk(url, streams):
    agents = pytest.importorskip("agents")
    from openai import AsyncOpenAI

    async def run():
        async with AsyncOpenAI(base_url=url, api_key="right") as client:
            model = agents.OpenAIChatCompletionsModel("tetherlm", client)
            agent = agents.Agent("adder", instructions="Add.", model=model, tools=[agents.function_tool(add)])
            if not streams:
                return (await agents.Runner.run(agent, "1+2, twice?")).final_output
            result = agents.Runner.run_streamed(agent, "1+2, twice?")
            assert [event async for event in result.stream_events()]
            return result.final_output

    agents.set_tracing_disabled(True)
    return asyncio.run(run())


def with_langgraph(url, streams):
    chat_model = pytest.importorskip("langchain_openai").ChatOpenAI
    model = chat_model(model="tetherlm", base_url=url, api_key="right", streaming=streams)
    agent = pytest.importorskip("langchain.agents").create_agent(model, tools=[add], system_prompt="Add.")
    return agent.invoke({"messages": [("user", "1+2, twice?")]})["messages"][-1].content


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("framework", [with_agents_sdk, with_langgraph])
def test_a_frameworks_tool_loop_is_one_segment(script, framework, streams, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    episode = script(*TURNS)
    assert framework(str(episode.client.base_url), streams) == "It is 6."
    [segment] = episode.session.segments()
    assert chat_format().codec.decode(segment.episode.sampled_ids) == "".join(TURNS)
    assert [one["content"] for one in segment.messages if one["role"] == "tool"] == ["3", "3", "6"]
