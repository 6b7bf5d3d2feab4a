"""Which requests continue which, and that each received token is trained on once."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.episodes.scripted import call
from tests.server.scripted_endpoint import ADD, chat_format, user

THINKING = "<think>\nhm\n</think>\n\n"


def say(episode, *messages, **options):
    reply = episode.create(model="any", messages=list(messages), **options).choices[0].message
    return [*messages, reply.to_dict()]


def sampled_texts(episode):
    decode = chat_format().codec.decode
    return [decode(segment.episode.sampled_ids) for segment in episode.session.segments()]


def test_a_reply_that_comes_back_respelled_keeps_its_own_tokens(script):
    first = THINKING + call(arguments='{"a":1,  "b":2}')
    episode = script(first, "3")
    question, reply = say(episode, user("hi"), tools=[ADD])
    respelled = {
        "id": "new",
        "function": {"name": "add", "arguments": json.dumps({"b": 2, "a": 1}, indent=2)},
    }
    result = {"role": "tool", "tool_call_id": "new", "content": [{"type": "text", "text": "3"}]}
    assert reply["reasoning_content"] == "hm"
    say(episode, question, {"role": "assistant", "tool_calls": [respelled]}, result, tools=[ADD])
    [segment] = episode.session.segments()
    between = "<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n"
    expected = f"{first}{between}<|im_start|>assistant\n3<|im_end|>"
    assert chat_format().codec.decode(segment.episode.completion_ids, False) == expected
    assert sampled_texts(episode) == [first + "3"]
    assert [message["role"] for message in segment.messages] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("first", "rewrite", "second"),
    [
        ({}, lambda history: history[1:], {}),
        ({}, lambda history: [history[0], history[1] | {"content": "edited"}], {}),
        ({}, list, {"tools": [ADD]}),
        ({}, list, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}),
        ({"stop": "e"}, list, {}),
    ],
    ids=["trimmed", "edited", "other tools", "other template variables", "cut at a stop string"],
)
def test_anything_else_starts_a_segment_whose_prompt_is_what_the_template_gives(
    script, first, rewrite, second
):
    episode = script("one", "two")
    messages = [*rewrite(say(episode, user("hi"), **first)), user("more")]
    say(episode, *messages, **second)
    assert sampled_texts(episode) == ["one", "two"]
    variables = second.get("extra_body", {}).get("chat_template_kwargs", {})
    expected = chat_format().codec.tokenizer.apply_chat_template(
        messages, tools=second.get("tools"), add_generation_prompt=True, return_dict=False, **variables
    )
    assert list(episode.session.segments()[1].episode.prompt_ids) == expected


@pytest.mark.parametrize("calls", [1, 2])
def test_without_parallel_calls_the_first_is_given_and_no_other_stays_in_the_context(script, calls):
    first, options = "\n".join([call()] * calls), {"tools": [ADD], "parallel_tool_calls": False}
    episode = script(first, "3")
    history = say(episode, user("hi"), **options)
    [given] = history[-1]["tool_calls"]
    say(episode, *history, {"role": "tool", "tool_call_id": given["id"], "content": "3"}, **options)
    assert sampled_texts(episode) == ([first + "3"] if calls == 1 else [first, "3"])
    assert chat_format().codec.decode(episode.session.replies[-1].context).count('"b": 2') == 1


@settings(max_examples=10)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_in_any_tree_of_requests_each_reply_is_marked_once_after_its_own_context(script, parents):
    episode, histories = script(*"abcdef"), [[]]
    for number, parent in enumerate(parents):
        histories.append(say(episode, *histories[parent % len(histories)], user(str(number))))
    found = [
        (*one.prompt_ids, *one.completion_ids[: index + 1])
        for one, *_ in episode.session.segments()
        for index in one.sampled_indices
    ]
    sampled = [(*one.context, *one.ids[:count]) for one in episode.session.replies for count in (1, 2)]
    assert sorted(found) == sorted(sampled)
    continued = {parent % (number + 1) for number, parent in enumerate(parents)} - {0}
    assert len(episode.session.segments()) == len(parents) - len(continued)


def test_the_last_message_is_the_last_reply_though_a_later_segment_came_between(script):
    episode = script("plan", "detail", "answer")
    history = say(episode, user("task"))
    say(episode, user("subtask"))
    say(episode, *history, user("result"))
    assert sampled_texts(episode) == ["plananswer", "detail"]
    assert [one["content"] for one in episode.session.messages] == [
        "plan",
        "subtask",
        "detail",
        "result",
        "answer",
    ]


def test_random_keys_follow_the_requests_and_not_their_order(script):
    keys = []
    for texts in ("aab", "baa"):
        episode = script(*"xxx")
        for text in texts:
            say(episode, user(text))
        keys.append(set(episode.keys))
    assert keys[0] == keys[1] and len(keys[0]) == 3


def test_a_retry_gets_the_reply_that_was_lost_and_one_never_received_is_not_trained_on(script):
    episode = script("lost", "late")
    episode.gate.clear()
    impatient = episode.client.with_options(timeout=0.1, max_retries=0)
    while len(episode.keys) < 2:
        with pytest.raises(openai.APITimeoutError):
            impatient.chat.completions.create(model="any", messages=[user(str(len(episode.keys)))])
    # It is answered only after the server has seen those connections close.
    episode.client.models.list()
    episode.gate.set()
    assert say(episode, user("1"))[-1]["content"] == "late"
    assert say(episode, user("1"), extra_headers={"x-stainless-retry-count": "1"})[-1]["content"] == "late"
    assert sampled_texts(episode) == ["late"]


def test_the_budget_covers_all_requests_even_parallel_ones(script):
    episode = script("ab", "cdefgh", "ijklmn", budget=10)
    say(episode, user("first"))
    assert not episode.session.ran_out
    episode.gate.clear()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(say, episode, user(text)) for text in "xy"]
        while len(episode.keys) < 3:
            episode.client.models.list()
        paused_at = episode.session.own_seconds
        episode.client.models.list()
        assert episode.session.own_seconds == paused_at
        episode.gate.set()
    assert all(reply.result() for reply in replies)
    assert sum(segment.episode.sampled_count for segment in episode.session.segments()) == 10
    with pytest.raises(openai.BadRequestError, match="max_completion_length"):
        say(episode, user("more"))
    assert episode.session.ran_out
