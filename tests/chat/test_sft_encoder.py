"""Which tokens an example teaches, on real chat templates."""

import json
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import byte_tokenizer, tiny_model, tiny_tokenizer, trl_template
from tetherlm.chat.format import ChatFormat
from tetherlm.chat.sft_encoder import SftEncoder
from tetherlm.errors import InputError
from tetherlm.jobs.sft.examples import ExampleLoader
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import no_progress
from tetherlm.settings import SftSettings

MODEL = tiny_model(vocab_size=300, max_position_embeddings=4096, eos_token_id=None)
QWEN = byte_tokenizer("qwen2_5")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def turns(*contents):
    return [
        {"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)
    ]


def episodes_of(row, tokenizer=QWEN, **options):
    settings, source = (
        SftSettings(model="m", examples=[], output_dir="o", **options),
        ModelSource(MODEL, tokenizer),
    )
    encoder = ChatFormat(tokenizer, settings, source.end_ids())
    lessons = SftEncoder(encoder)
    with ExitStack() as stack:
        [example] = ExampleLoader(settings, source, lessons).load([row], stack, no_progress)
        return lessons.episodes(example)


def learned(row, tokenizer=QWEN, **options):
    return [tokenizer.decode(one.sampled_ids) for one in episodes_of(row, tokenizer, **options)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": turns("q", "a", "r", "b", "unanswered")}, "a<|im_end|>b<|im_end|>"),
        ({"messages": turns("q", "worked"), "answer": "7"}, "worked<|im_end|>"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, "a<|im_end|>"),
        ({"prompt": turns("q", "a", "r"), "completion": turns("", "b")[1:]}, "b<|im_end|>"),
        ({"prompt": turns("q", "It is"), "completion": " 7"}, " 7<|im_end|>"),
        ({"instruction": "q", "input": "i", "output": "a"}, "a<|im_end|>"),
        ({"problem": "q", "answer": 7, "solution": "so 7"}, "so 7<|im_end|>"),
        ({"question": "q", "answer": 7}, "7<|im_end|>"),
        ({"text": "once upon"}, "nce upon<|im_end|>"),
    ],
)
def test_every_shape_of_row(row, expected):
    assert learned(row) == [expected]


def test_a_model_with_no_template_learns_the_answer_after_the_prompt():
    tokenizer = tiny_tokenizer(bos=True)
    [episode] = episodes_of({"prompt": "1+1:", "answer": "2"}, tokenizer)
    assert [tokenizer.decode(ids) for ids in (episode.prompt_ids, episode.completion_ids)] == [
        "<bos>1+1:",
        "2<end>",
    ]
    assert learned({"text": "abc"}, tokenizer) == ["abc<end>"]


@pytest.mark.parametrize(("name", "end"), [("qwen2_5", "<|im_end|>"), ("llama3", "<|eot_id|>")])
@given(contents=st.lists(st.text("ab\né", min_size=1).map("x{}y".format), min_size=2, max_size=6))
def test_the_mask_is_that_of_trls_marked_templates_less_the_line_break(name, end, contents):
    tokenizer, messages = byte_tokenizer(name, end=end), turns(*contents[: len(contents) // 2 * 2])
    marked = tokenizer.apply_chat_template(
        messages, chat_template=trl_template(f"{name}_training"), return_assistant_tokens_mask=True
    )
    [episode] = episodes_of({"messages": messages}, tokenizer)
    ids = [*episode.prompt_ids, *episode.completion_ids]
    assert ids == marked["input_ids"][: len(ids)]
    theirs = tokenizer.decode(
        [one for one, own in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if own]
    )
    assert tokenizer.decode(episode.sampled_ids) == theirs.replace(f"{end}\n", end)


def test_a_template_that_drops_earlier_thoughts_teaches_each_turn_in_its_own_context():
    tokenizer = byte_tokenizer("qwen3")
    first, second = episodes_of({"messages": turns("q", "<think>\none\n</think>\n\na", "r", "b")}, tokenizer)
    assert tokenizer.decode(first.sampled_ids) == "<think>\none\n</think>\n\na<|im_end|>"
    assert "one" not in tokenizer.decode(second.prompt_ids) and tokenizer.decode(second.sampled_ids).endswith(
        "b<|im_end|>"
    )


@pytest.mark.parametrize("arguments", [{"a": 1}, json.dumps({"a": 1})])
def test_calls_are_learned_and_results_and_schemas_are_only_seen(arguments):
    call = CALL | {"function": {"name": "add", "arguments": arguments}}
    messages = [
        *turns("q"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "RESULT<|im_end|>"},
        *turns("", "a")[1:],
    ]
    [episode] = episodes_of(
        {"messages": messages, "tools": [{"type": "function", "function": {"name": "SCHEMA"}}]}
    )
    assert (
        QWEN.decode(episode.sampled_ids)
        == '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>a<|im_end|>'
    )
    assert "SCHEMA" in QWEN.decode(episode.prompt_ids) and "RESULT" in QWEN.decode(episode.completion_ids)
    assert episode.completion_ids.count(QWEN.eos_token_id) == 3


def test_what_a_template_leaves_out_is_never_lost_silently(caplog):
    with pytest.raises(InputError, match=r"leaves out an assistant's tool calls.*chatml-tools"):
        episodes_of(
            {"messages": [*turns("q"), {"role": "assistant", "tool_calls": [CALL]}]},
            tiny_tokenizer(chat=True),
        )
    episodes_of({"messages": [*turns("q"), {"role": "assistant", "content": "a", "reasoning_content": "hm"}]})
    assert "drops or changes part" in caplog.text


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "q"}, {}, "nothing to learn"),
        ({"messages": turns("q")}, {}, "nothing to learn"),
        ({"messages": [*turns("q"), {"role": "assistant", "content": "bad", "weight": 0}]}, {}, "weight 0"),
        ({"question": "q", "answer": ["a", "b"]}, {}, "no text or assistant turn"),
        ({"question": "q", "answer": " "}, {}, "no text or assistant turn"),
        ({"text": "abcdef"}, {"max_length": 6}, "7 tokens, over the limit of 6.*never cut"),
        ({"text": "a" * 10**6}, {}, "over the limit of 4,096"),
        ({"text": "abcdef"}, {"max_length": 6, "on_long_prompt": "skip"}, "all 1 examples were skipped"),
        ({"text": "a"}, {"max_length": 5000}, "above this model's 4,096"),
    ],
)
def test_a_row_that_cannot_be_learned_is_named(row, options, message):
    with pytest.raises(InputError, match=message):
        episodes_of(row, **options)


def test_a_template_that_holds_the_answer_is_learned_whole_and_not_as_a_prompt_to_copy():
    row = {"instruction": "q", "output": "a"}
    assert learned(row, prompt_template="Q: {instruction} A: {output}") == [": q A: a<|im_end|>"]


def test_a_reply_that_lacks_the_templates_opening_gets_a_warning(caplog):
    row = {"messages": turns("q", "a")}
    learned(row)
    assert "opens it with" not in caplog.text
    learned(row, byte_tokenizer("olmo3_think"))
    assert "opens it with '<think>'" in caplog.text
