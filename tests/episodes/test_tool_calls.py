import asyncio
import os
import threading
from functools import partial, update_wrapper

import pytest
from transformers.utils import get_json_schema

from tests.episodes.calls import result, tool_set
from tests.episodes.scripted import add, call, play
from tests.runs.made_up import contents
from tests.tiny import byte_tokenizer
from tetherlm.errors import InputError
from tetherlm.prompts.prompt_set import Prompt

ROW = Prompt(row=0, prompt="hi", columns={}, location="row 0")


def test_a_rows_schema_is_shown_and_the_function_of_that_name_is_run(tmp_path):
    schema = {
        "type": "function",
        "function": {"name": "add", "description": "As deployed.", "parameters": {}},
    }
    sample, _ = play(tmp_path, [call(), "a"], prompts=[{"prompt": "hi", "tools": [schema]}], tools=add)
    shown = byte_tokenizer("qwen2_5").decode(sample["prompt_ids"])
    assert "As deployed." in shown and "Adds two" not in shown and sample["messages"][1]["content"] == "3"


@pytest.mark.parametrize("isolates", [False, True])
@pytest.mark.parametrize(("bound", "free"), [(partial(add, 40), "b"), (partial(add, b=40), "a")])
def test_a_partials_bound_arguments_are_neither_shown_nor_replaceable(bound, free, isolates):
    with tool_set(tools=bound, isolate_tools=isolates) as tools:
        [schema] = (one["function"] for one in tools.schemas_for(ROW))
        assert (schema["name"], schema["description"]) == ("add", "Adds two numbers.")
        assert list(schema["parameters"]["properties"]) == schema["parameters"]["required"] == [free]
        assert result(tools, "add", **{free: 2}) == "42"
        assert result(tools, "add", a=1, b=1).startswith("{'error'")


def test_a_named_partial_has_the_schema_that_trl_gives_it():
    named = update_wrapper(partial(add, b=40), add)
    with tool_set(tools=named) as tools:
        assert tools.schemas_for(ROW) == [get_json_schema(named)] and result(tools, "add", a=2) == "42"


def test_a_partial_that_is_refused_keeps_its_arguments_to_itself():
    with (
        pytest.raises(InputError, match="cannot be described") as caught,
        tool_set(tools=partial(lambda key: 0, key="hunter2")) as tools,
    ):
        tools.schemas_for(ROW)
    assert "hunter2" not in str(caught.value)


class Kinds:
    def reset(self):
        pass

    @staticmethod
    def static(n: int) -> int:
        """Doubles.

        Args:
            n: A number.
        """
        return 2 * n

    @classmethod
    def of_the_class(cls) -> int:
        """Gives 1."""
        return 1


def test_as_in_trl_a_static_method_is_a_tool_and_a_class_method_is_not(tmp_path):
    turns = [call("static", '{"n": 4}') + call("of_the_class", "{}"), "a"]
    sample, _ = play(tmp_path, turns, environment_factory=Kinds)
    assert [one["content"] for one in sample["messages"][1:3]] == [
        "8",
        "{'error': 'Tool of_the_class not found.'}",
    ]


def test_when_every_call_fails_the_terminal_gives_the_commonest_error_and_no_file_has_the_key(
    tmp_path, capsys
):
    def search() -> str:
        """Searches."""
        raise ConnectionError("401 for https://example.org/?api_key=hunter2&q=1")

    sample, _ = play(
        tmp_path,
        [call("search", "{}") * 2 + call("other", "{}"), "a"],
        tools=search,
        max_completion_length=600,
    )
    shown = " ".join(capsys.readouterr().err.split())
    assert (
        "Every tool call has failed" in shown
        and "search: 401 for https://example.org/?api_key=***&q=1" in shown
    )
    assert "easier prompts" not in shown and "api_key=***" in sample["messages"][1]["content"]
    assert not any(b"hunter2" in content for content in contents(tmp_path).values())


@pytest.mark.parametrize(("failures", "warnings"), [(31, 0), (70, 1)])
def test_a_tool_that_breaks_later_is_reported_once(caplog, failures, warnings):
    with tool_set(tools=add) as tools:
        result(tools, "add", a=1, b=1)
        for _ in range(failures):
            result(tools, "add")
    assert caplog.text.count("The latest tool calls have all failed") == len(caplog.records) == warnings


def test_a_tool_that_waits_for_the_callers_event_loop_is_explained(caplog):
    async def main():
        loop = asyncio.get_running_loop()

        async def fetch():
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop))

        with tool_set(tools=fetch, tool_timeout=0.05) as tools:
            assert "Timed out" in result(tools, "fetch")

    asyncio.run(main())
    assert "fetch timed out. This job was started inside a running event loop" in caplog.text


def test_a_result_that_could_never_fit_is_not_kept():
    def dump():
        return "x" * 10**7

    with tool_set(tools=dump, max_completion_length=256) as tools:
        assert len(kept := result(tools, "dump")) < 10**5 and "characters left out" in kept


@pytest.mark.parametrize("isolates", [False, True])
def test_a_method_that_timed_out_or_crashed_ends_its_episode_unscored(tmp_path, isolates):
    released = threading.Event()

    class Late:
        def reset(self):
            self.won = False

        def slow(self) -> str:
            """Wins, too late."""
            self.won = True
            if isolates:
                os._exit(1)
            released.wait()

        def get_reward(self):
            return float(self.won)

    options = {
        "environment_factory": Late,
        "isolate_tools": isolates,
        "tool_timeout": 60 if isolates else 1,
        "reward": None,
    }
    try:
        sample, _ = play(tmp_path, [call("slow", "{}") * 2, "a"], **options)
    finally:
        released.set()
    [error] = sample["messages"][1:]
    assert ("process has ended" if isolates else "Timed out after 1 s") in error["content"]
    assert sample["reward"] is None and not sample["finished"]
