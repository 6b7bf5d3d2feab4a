"""The protocol, as the `openai` package's client and types see it."""

import json

import openai
import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.episodes.scripted import call
from tests.server.scripted_endpoint import ADD, chat_format, user
from tetherlm.errors import InputError
from tetherlm.server import app

ASK = {"model": "any", "messages": [user("hi")]}
TWO_CALLS = "<think>\nhm\n</think>\n\n" + call() + "\n" + call(arguments='{"a": "é"}')


def whole(episode, **options):
    raw = episode.client.chat.completions.with_raw_response.create(**ASK | options)
    return ChatCompletion.model_validate_json(raw.text, strict=True)


def streamed(episode, **options):
    options = ASK | options | {"stream_options": {"include_usage": True}}
    with episode.client.chat.completions.stream(**options) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        return stream.current_completion_snapshot


@pytest.mark.parametrize("ask", [whole, streamed])
class TestReplies:
    def test_parallel_calls_come_with_reasoning_and_usage(self, script, ask):
        episode = script(TWO_CALLS)
        reply = ask(episode, tools=[ADD | {"function": ADD["function"] | {"strict": True}}])
        [choice], [segment] = reply.choices, episode.session.segments()
        calls = choice.message.tool_calls
        assert [json.loads(one.function.arguments) for one in calls] == [{"a": 1, "b": 2}, {"a": "é"}]
        assert len({one.id for one in calls}) == 2
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "hm")
        assert reply.usage.prompt_tokens == len(segment.episode.prompt_ids)
        assert reply.usage.completion_tokens == len(TWO_CALLS.encode()) + 1

    @pytest.mark.parametrize(
        ("options", "content", "reason", "tokens"),
        [
            ({}, "one. two!", "stop", 10),
            ({"max_tokens": 3}, "one", "length", 3),
            ({"max_completion_tokens": 10}, "one. two!", "stop", 10),
            ({"stop": ". t"}, "one", "stop", 6),
            ({"stop": ["!", "w"], "max_tokens": 7}, "one. t", "stop", 7),
        ],
    )
    def test_a_reply_ends_where_the_request_says(self, script, ask, options, content, reason, tokens):
        reply = ask(script("one. two!"), **options)
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (content, reason)
        assert reply.usage.completion_tokens == tokens


@pytest.mark.parametrize(
    ("text", "options"), [(call(arguments="{oops"), {}), (call(), {"tool_choice": "none"})]
)
def test_a_malformed_or_unwanted_call_stays_text(script, text, options):
    message = whole(script(text), tools=[ADD], **options).choices[0].message
    assert (message.content, message.tool_calls) == (text, None)


def test_the_model_sees_a_request_as_the_stock_template_writes_it(script):
    parameters = {"type": "object", "properties": {"a": {"enum": [1, None], "default": None}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    said = [
        user("hi"),
        {"role": "assistant", "content": ""},
        user("so?"),
        {"role": "assistant", "content": "A"},
    ]
    defaults = {"n": 1, "tool_choice": "auto", "response_format": {"type": "text"}, "top_p": 0, "stop": []}
    for continues in (False, True):
        episode = script("x")
        messages = [one | {"content": one["content"] or None} for one in said]
        whole(
            episode,
            messages=messages,
            tools=tools,
            extra_body={"continue_final_message": continues},
            **defaults,
        )
        expected = chat_format().codec.tokenizer.apply_chat_template(
            said,
            tools,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            return_dict=False,
        )
        assert list(episode.session.replies[0].context) == expected


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tool_choice": "required"}, "tool_choice would change what the model samples"),
        ({"response_format": {"type": "json_object"}}, "response_format would change"),
        ({"frequency_penalty": 1}, "frequency_penalty would change"),
        ({"n": 2}, "n is not implemented"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "wizard"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "not text"),
        ({"tools": [{"type": "web_search"}]}, "not a JSON schema"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"messages": [user("x" * 5000)]}, "context_length_exceeded"),
        ({"messages": [user("x" * 140_000)]}, "context_length_exceeded"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_says_why(script, body, words):
    episode = script()
    with pytest.raises(openai.BadRequestError) as refusal:
        episode.create(**ASK, extra_body=body)
    assert words in f"{refusal.value.code} {refusal.value.message}"
    assert refusal.value.type == "invalid_request_error" and not episode.keys


def test_a_wrong_key_a_wrong_path_and_a_huge_body_are_refused(script, monkeypatch):
    client = script().client
    assert [Model.model_validate(one.to_dict()).id for one in client.models.list()] == ["tiny"]
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        client.with_options(api_key="wrong").chat.completions.create(**ASK)
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.responses.create(model="any", input="hi")
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 10)
    with pytest.raises(openai.APIStatusError, match="413"):
        client.chat.completions.create(**ASK)


def test_a_port_that_is_taken_is_named(script):
    port = script().client.base_url.port
    with pytest.raises(InputError, match=f"port {port}"), app.serving("tiny", {}.get, "127.0.0.1", port):
        pass
