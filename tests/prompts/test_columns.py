import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tetherlm.errors import InputError
from tetherlm.prompts.columns import Columns
from tetherlm.settings import TaskOptions

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief"}
REPLY = {"role": "assistant", "content": "Hello"}


def split(*records, **options):
    """The prompt and columns of the last record."""
    located = [(f"line {number}", record) for number, record in enumerate(records, 1)]
    columns = Columns(located, TaskOptions(prompts="file", reward="exact", **options))
    return columns.split(*located[-1])


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({" QUESTION ": "q ", "Ground Truth": "007"}, "q ", "007"),
        ({"prompt": "p", "question": "q", "answer": 4, "solution": "long"}, "p", 4),
        ({"problem": "q", "solution": "s", "text": "t"}, "q", "s"),
        ({"prompt": 12}, "12", None),
        ({"instruction": "Add", "input": "1 and 2", "output": "3"}, "Add\n1 and 2", "3"),
        ({"instruction": "Greet", "input": "", "output": "Hi"}, "Greet", "Hi"),
        ({"input": "q", "target": "a"}, "q", "a"),
        ({"messages": [SYSTEM, USER, REPLY]}, [SYSTEM, USER], "Hello"),
        ({"messages": [USER, REPLY, USER]}, [USER, REPLY, USER], None),
        ({"messages": [USER, REPLY], "answer": "4"}, [USER], "4"),
        ({"messages": [USER, REPLY], "answer": None}, [USER], "Hello"),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, [USER], "Yo"),
        (
            {"prompt": [USER], "reward_model": {"ground_truth": "18"}, "extra_info": {"answer": "x"}},
            [USER],
            "18",
        ),
        (
            {"prompt": [{"Role": "User", "content": [{"type": "text", "text": "Hi"}], "name": None}]},
            [USER],
            None,
        ),
        ({"prompt": json.dumps([USER, REPLY])}, [USER], "Hello"),
        ({"prompt": repr([USER, REPLY])}, [USER], "Hello"),
        ({"prompt": '[{"a": 1}]'}, '[{"a": 1}]', None),
    ],
)
def test_usual_shapes_need_no_flags(record, prompt, answer):
    found, columns = split(record)
    assert (found, columns.get("answer")) == (prompt, answer)


def test_every_other_column_is_kept():
    assert split({"question": "q", "solution": "s", " level ": 3})[1] == {
        "solution": "s",
        "level": 3,
        "answer": "s",
    }


def test_tool_calls_stay_in_a_conversation():
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    result = {"role": "tool", "name": "add", "content": "3"}
    assert split({"messages": [USER, call, result]})[0] == [USER, {**call, "content": ""}, result]


def test_flags_name_nested_or_dotted_columns_in_any_case():
    record = {"Task": {"text": "q"}, "key.value": "a", "answer": "other"}
    prompt, columns = split(record, prompt_column="task.text", answer_column="key.value")
    assert (prompt, columns["answer"]) == ("q", "a")


def test_a_row_without_the_named_answer_gets_no_other():
    assert (
        split({"prompt": "p", "key": 1}, {"prompt": "p", "answer": 2}, answer_column="key")[1]["answer"]
        is None
    )


def test_a_template_fills_columns_and_leaves_other_braces():
    template = '{question} {meta.n} \\boxed{} {"a": 1} {{question}}'
    prompt, columns = split({"Question": "{meta.n}", "meta": {"n": 2}}, prompt_template=template)
    assert prompt == '{meta.n} 2 \\boxed{} {"a": 1} {question}'
    assert columns["Question"] == "{meta.n}"


def test_a_column_that_the_model_will_not_see_is_pointed_out(caplog):
    split({"question": "Who?", "context": "A story"})
    assert "will not see column 'context'" in caplog.text


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (
            {"frage": "q", "meta": {"id": 1}},
            {},
            "columns are 'frage', 'meta.id'. Choose one with --prompt-column",
        ),
        ({"question": "q", "problem": "p"}, {}, "could be 'question' or 'problem'.*--prompt-column"),
        (
            {"prompt": "p", "solution": "s", "target": "t"},
            {},
            "could be 'solution' or 'target'.*--answer-column",
        ),
        ({"question": "q"}, {"prompt_column": "qestion"}, "Did you mean 'question'"),
        ({"question": "q"}, {"prompt_template": "{topic}"}, "names 'topic', but the columns are 'question'"),
        ({"question": "q"}, {"prompt_template": "Hello"}, "names no column"),
        ({"question": "q"}, {"prompt_template": "{question}", "prompt_column": "question"}, "Keep one"),
        ({"question": " "}, {"prompt_template": "Solve: {question}"}, "line 1: the prompt is empty"),
        ({"prompt": " \n"}, {}, "line 1: the prompt is empty"),
        ({"prompt": None}, {}, "line 1: the prompt is empty"),
        ({"prompt": []}, {}, "line 1: the prompt is empty"),
        ({"prompt": [REPLY]}, {}, "line 1: the prompt is empty"),
        ({"prompt": [SYSTEM, {"role": "user", "content": ""}]}, {}, "line 1: the prompt is empty"),
        ({"prompt": {"0": "a"}}, {}, "neither text nor chat messages"),
        ({"prompt": ["a"]}, {}, "line 1: message 1 is 'a'"),
        ({"prompt": [USER, {"role": "narrator", "content": "a"}]}, {}, "message 2 has the role 'narrator'"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "can only be text"),
        ({"prompt": '[{"role": "user" "content": "a"}]'}, {}, "looks like chat messages"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_explained(record, options, message):
    with pytest.raises(InputError, match=message):
        split(record, **options)


def test_a_later_row_does_not_fall_back_to_another_column():
    with pytest.raises(InputError, match="line 2: this row has no column 'prompt', only 'text'"):
        split({"prompt": "a"}, {"text": "b"})


NAMES = st.sampled_from(["prompt", "messages", "instruction", "input", "answer", "role", "content", "text"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "user", "assistant", USER, REPLY]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100)
@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=3), min_size=1, max_size=2))
def test_any_record_gives_a_prompt_or_our_error(records):
    try:
        prompt, _ = split(*records)
    except InputError:
        return
    assert prompt
    assert isinstance(prompt, str) or all(isinstance(turn["content"], str) for turn in prompt)
