import json
import shlex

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
        ({"messages": json.dumps([USER, REPLY])}, [USER], "Hello"),
        ({"messages": repr([USER, REPLY])}, [USER], "Hello"),
        ({"prompt": '[{"a": 1}]'}, '[{"a": 1}]', None),
        ({"question": "q", "problem": "q", "target": 1, "gold": 1}, "q", 1),
        ({"prompt": ["Hi"]}, [USER], None),
        ({"messages": [{"from": "human", "value": [{"type": "text", "value": "Hi"}]}]}, [USER], None),
        ({"prompt": [USER, REPLY], "answer": "4"}, [USER, REPLY], "4"),
        ({"prompt": [USER, REPLY], "answer": None}, [USER, REPLY], None),
        ({"prompt": [USER, REPLY]}, [USER, REPLY], None),
        ({"messages": [USER, REPLY], "label": False}, [USER], None),
        ({"prompt": "q", "completion": "a", "label": False}, "q", None),
        ({"prompt": "q", "completion": "a", "label": 0}, "q", 0),
        ({"messages": [USER, REPLY], "label": True}, [USER], "Hello"),
        ({"prompt": "q", "completion": "a", "label": "TRUE"}, "q", "a"),
        ({"question": "Is it?", "label": True}, "Is it?", True),
        ({"messages": [USER, REPLY], "label": "greeting"}, [USER], "greeting"),
        ({"problem": "q", "solution": "So \\boxed{7}, in 2 steps."}, "q", "So \\boxed{7}, in 2 steps."),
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


@pytest.mark.parametrize("encode", [json.dumps, lambda call: [call | {"arguments": '{"a": 1}'}]])
def test_sharegpts_calls_and_observations_become_tool_turns(encode):
    call = {"name": "double", "arguments": {"a": 1}}
    turns = [("human", "Hi"), ("function_call", encode(call)), ("observation", "2"), ("gpt", "It is 2")]
    prompt, columns = split({"conversations": [{"from": role, "value": value} for role, value in turns]})
    assert prompt == [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "2"},
    ]
    assert columns["answer"] == "It is 2"


def test_the_calls_of_a_final_turn_reach_rewards():
    calls = [{"name": "add"}]
    assert split({"messages": [USER, {"role": "assistant", "tool_calls": calls}]})[1]["tool_calls"] == calls


def test_a_label_is_the_answer_when_the_reply_that_it_judges_is_in_the_prompt():
    record = {"question": "q", "response": "a", "label": False}
    assert split(record, prompt_template="Is {response} right for {question}?")[1]["answer"] is False


def test_columns_that_were_equal_may_not_differ_later():
    columns = Columns(
        [("line 1", {"problem": "a", "question": "a"})], TaskOptions(prompts="f", reward="exact")
    )
    with pytest.raises(InputError, match=r"line 900: 'problem' and 'question' .* differ.*--prompt-column"):
        columns.split("line 900", {"problem": "b", "question": "c"})


def test_names_reach_into_lists():
    record = {"turns": ["a", "b"], "Cases": [{"input": 1}, {"input": 2}], "Story (en)": "s"}
    template = r"{turns[0]} {turns.1} {cases[-1].input} {cases.input} {Story (en)} \sqrt{x[1]}"
    assert split(record, prompt_template=template)[0] == r"a b 2 [1, 2] s \sqrt{x[1]}"
    prompt, columns = split(record, prompt_column="turns[1]", answer_column="cases[0].input")
    assert (prompt, columns["answer"]) == ("b", 1)
    with pytest.raises(InputError, match=r"line 2: this row has no column 'turns\[1\]'"):
        split(record, {"turns": ["a"]}, prompt_template="{turns[1]}")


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


@pytest.mark.parametrize(
    ("records", "options", "named", "whole_prompt"),
    [
        (
            [{"Story": "Ann has 4 pears.", "Question": "How many?"}],
            {},
            "'Story'",
            "Ann has 4 pears.\nHow many?",
        ),
        ([{"question": "Who?", "context": "A story"}], {}, "'context'", "Who?\nA story"),
        (
            [{"文章": "安有四个梨和两个苹果。", "question": "几个？"}],
            {},
            "'文章'",
            "安有四个梨和两个苹果。\n几个？",
        ),
        (
            [{"instruction": "Add", "cases": [{"input": "1 2", "output": "3"}]}],
            {},
            "'cases.input'",
            "Add\n1 2",
        ),
        ([{"question": "Pick", "choices": {"text": ["a", "b"]}}], {}, "'choices.text'", "Pick\na\nb"),
        (
            [{"question": "Pick", "choices": {"A": "x", "B": "y"}}],
            {},
            "'choices.A', 'choices.B'",
            "Pick\nx\ny",
        ),
        (
            [{"question": "Sum", "nums": [1]}, {"question": "Sum", "nums": [2, 3]}],
            {},
            "'nums'",
            "Sum\n[2, 3]",
        ),
        (
            [{"question": {"stem": "Pick", "choices": [{"text": "x", "label": "A"}, {"text": "y"}]}}],
            {"prompt_column": "question.stem"},
            "'question.choices.text'",
            "Pick\nx\ny",
        ),
    ],
)
def test_unseen_text_is_named_with_a_template_that_shows_it(caplog, records, options, named, whole_prompt):
    split(*records, **options)
    [warning] = caplog.messages
    assert f"will not see column {named}." in warning
    [template] = shlex.split(warning.partition("--prompt-template ")[2].removesuffix("."))
    assert split(*records, prompt_template=template.replace("\\n", "\n"))[0] == whole_prompt
    assert caplog.messages == [warning]


def test_unseen_text_beside_messages_belongs_in_them(caplog):
    split({"messages": [USER], "story": "Be brief"})
    assert caplog.messages == [
        "The model will not see column 'story'. If that text is part of the problem, add it to the messages."
    ]


@pytest.mark.parametrize(
    "beside",
    [
        {
            "id": "test/algebra/7.json",
            "subject": "Counting & Probability",
            "level": 2,
            "at": "2024-01-02 10:00",
        },
        {
            "answer": "4",
            "solution": "She has two and two.",
            "meta": {"worked_solution": "Two and two is four."},
        },
        {"extra": {"question": "How many pears has Ann?"}, "notes": "", "history": []},
        {"answer": "Four.", "text": "### Question:\nHow many pears has Ann?\n### Response:\nFour."},
        {"chosen": [{"role": "user", "content": "How many pears has Ann?"}, REPLY]},
        {"tools": [{"name": "add", "description": "Adds two numbers and returns their sum."}]},
        {"system": "You are a careful counter of pears.", "history": [["Who is Ann?", "A girl with pears."]]},
        {"metadata": {"source_dataset": "chain_sum", "terms": [14, 27], "expression": "14 + 27 - 3 * 1"}},
        {"environment": "the orchard with pears"},
    ],
)
def test_labels_answers_and_copies_of_the_prompt_get_no_warning(caplog, beside):
    split({"prompt": "How many pears has Ann?", **beside})
    assert not caplog.messages


def test_values_that_many_rows_share_are_categories(caplog):
    split(
        *(
            {"prompt": f"q{row}", "topic": f"number theory {row % 2}", "tags": [row % 3 + 70]}
            for row in range(20)
        )
    )
    assert not caplog.messages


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
        ({"prompt": [REPLY], "answer": 1}, {}, "line 1: the prompt is empty"),
        ({"prompt": [USER, "a"]}, {}, "line 1: message 2 is 'a'"),
        ({"prompt": ["a", "b"]}, {}, r"list of 2 strings.*--prompt-column 'prompt\[0\]'"),
        ({"turns": ["a"]}, {"prompt_template": "{turns[1]}"}, r"names 'turns\[1\]'"),
        ({"turns": ["a"], "q": "b"}, {"prompt_template": "{q} {turn[0]}"}, "Did you mean 'turns'"),
        (
            {"prompt": [USER, {"from": "function_call", "value": "add(1)"}]},
            {},
            "message 2 is a function call",
        ),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image", "value": "a.png"}]}]},
            {},
            "only be text",
        ),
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
