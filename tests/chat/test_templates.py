"""Every real chat template, judged by an oracle that shares no code with `ChatFormat`."""

import re
from collections import Counter
from itertools import compress, count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.oracle import judge_sft, judge_tools, learned_turns, shows_tools, stock, words
from tests.chat.templates import (
    FOLDER,
    INSTALLED,
    TOOLS,
    WRITTEN,
    assistant,
    chat_for,
    example,
    result,
    tokenizer_for,
    user,
)
from tetherlm.errors import InputError
from tetherlm.ops.episode import Episode

ALL = [*INSTALLED, *WRITTEN]
SYSTEM = {"role": "system", "content": "W0w"}
FIND, SORT = ("find", {"text": "W2w"}), ("sort", {"items": ["W3w"]})
CONVERSATIONS = [
    [user("W1w"), assistant("W2w"), user("W3w"), assistant("W4w")],
    [
        SYSTEM,
        user("W1w"),
        assistant("W2w", weight=0),
        user("W3w"),
        assistant("W4w"),
        user("W5w"),
        assistant("W6w"),
    ],
    [
        user("W1w"),
        assistant("W2w", reasoning_content="W3w"),
        user("W4w"),
        assistant("W5w", reasoning_content="W6w"),
    ],
    [user("W1w"), assistant("W3w", FIND), result("W4w"), assistant("W5w")],
    [user("W1w"), assistant("", FIND, SORT), result("W4w"), result("W5w", "sort", 1), assistant("W6w")],
    [user("W1w"), assistant("", FIND), result("W4w"), assistant("W5w"), user("W6w"), assistant("W7w")],
]
CALLS = [
    ("find", {"text": "12 (a, b) {c: d} é", "count": 3}),
    ("sort", {"items": [1, "x"], "where": {"a": [2.5]}, "exact": True}),
]


def test_sft_is_never_wrong_and_learns_what_a_template_can_show():
    verdicts = Counter()
    for name in ALL:
        for number, messages in enumerate(CONVERSATIONS):
            try:
                verdicts[judge_sft(name, messages)] += 1
            except Exception as error:
                raise AssertionError(f"{name}, conversation {number}") from error
    assert verdicts["right"] > 3 * len(ALL)
    assert verdicts["right"] >= 0.98 * (verdicts["right"] + verdicts["refused"])


@pytest.mark.parametrize(
    "text",
    [
        "[[W2w<|im_end|>\n<|im_start|>user\nW3w<|im_end|>]]\n<|im_start|>assistant\n[[W4w<|im_end|>]]",
        "W2w<|im_end|>\n<|im_start|>user\nW3w<|im_end|>\n<|im_start|>assistant\n[[W4w<|im_end|>]]",
        "[[W2w]]<|im_end|>\n<|im_start|>user\nW3w<|im_end|>\n<|im_start|>assistant\n[[W4w<|im_end|>]]",
        "[[W2w<|im_end|>]]\n<|im_start|>assistant\n[[W4w<|im_end|>]]",
        "[[W2w<|im_end|>]]\n<|im_start|>user\nW3w<|im_end|>\n<|im_start|>assistant\n[[W4w!<|im_end|>]]",
    ],
    ids=["a user's text", "a missed reply", "no end token", "a lost context", "a stray token"],
)
def test_the_oracle_fails_wrong_episodes(text, monkeypatch):
    encode = tokenizer_for("qwen2_5").encode
    pieces = [encode(piece) for piece in re.split(r"\[\[|\]\]", text)]
    mask = [place % 2 == 1 for place, piece in enumerate(pieces) for _ in piece]
    prompt = encode(stock("qwen2_5", CONVERSATIONS[0][:1], add_generation_prompt=True))
    episode = Episode(prompt, [token for piece in pieces for token in piece], mask)
    monkeypatch.setattr(chat_for("qwen2_5"), "episodes", lambda example: [episode])
    with pytest.raises((AssertionError, ValueError)):
        judge_sft("qwen2_5", CONVERSATIONS[0])


def test_calls_are_read_and_answered_where_a_template_shows_tools():
    names, refused = list(filter(shows_tools, ALL)), []
    for name in names:
        takes_two = {"W2w", "W3w"} <= set(words(stock(name, CONVERSATIONS[4][:2], TOOLS)))
        try:
            for calls in [CALLS, [("find", {})]] if takes_two else [CALLS[:1], CALLS[1:], [("find", {})]]:
                judge_tools(name, *calls)
        except InputError:
            refused.append(name)
        except Exception as error:
            raise AssertionError(name) from error
    assert len(refused) <= 0.1 * len(names) and not set(refused) & set(WRITTEN), refused


def test_the_learned_tokens_are_those_that_trl_marks():
    """But for spaces and empty thoughts, and for which of a template's end tokens closes an earlier turn."""

    def essence(text):
        return re.sub(r"(<\|(end|im_end|eos|return)\|>)+", "<end>", re.sub(r"\s|</?think>", "", text))

    names = [name for name in INSTALLED if (FOLDER / f"{name}_training.jinja").exists()]
    for name in names:
        tokenizer, messages = tokenizer_for(name), CONVERSATIONS[0]
        ours = [
            token
            for _, ids in learned_turns(name, chat_for(name).episodes(example(messages)))
            for token in ids
        ]
        if name.startswith(("idefics", "llava", "smolvlm")):
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        template = (FOLDER / f"{name}_training.jinja").read_text()
        marked = tokenizer.apply_chat_template(
            messages, chat_template=template, return_assistant_tokens_mask=True
        )
        theirs = list(compress(marked["input_ids"], marked["assistant_masks"]))
        assert essence(tokenizer.decode(ours)) == essence(tokenizer.decode(theirs)), name
    assert len(names) > 50


@st.composite
def conversations(draw):
    fresh = (f"W{number}w" for number in count())

    def text():
        return draw(st.sampled_from(["{}", " {} é\n", "a\n\n{}."])).format(next(fresh))

    def marks():
        return ({"reasoning_content": text()} if thinks and draw(st.booleans()) else {}) | (
            {"weight": 0} if draw(st.integers(0, 4)) == 0 else {}
        )

    thinks, most_steps = draw(st.booleans()), draw(st.sampled_from([0, 3]))
    messages = [{"role": "system", "content": text()}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 4))):
        messages.append(user(text()))
        for _ in range(draw(st.integers(0, most_steps))):
            calls = [("find", {"text": next(fresh)}) for _ in range(draw(st.integers(1, 2)))]
            messages.append(assistant(text() if draw(st.integers(0, 3)) == 0 else "", *calls, **marks()))
            messages += [result(text(), number=number) for number in range(len(calls))]
        messages.append(assistant(text(), **marks()))
    messages[-1].pop("weight", None)
    return messages


@given(st.sampled_from(ALL), conversations())
def test_any_conversation_is_learned_in_its_own_contexts_or_cannot_be_shown(name, messages):
    # That template garbles a conversation's second turn of calls.
    assert judge_sft(name, messages) != "refused" or name == "deepseekv3"
