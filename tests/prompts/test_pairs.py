import csv
import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tetherlm.errors import InputError
from tetherlm.prompts.pairs import PairColumns
from tetherlm.prompts.prompt_set import load_prompts
from tetherlm.settings import PairColumnOptions

SYSTEM, ASKS, ASKS_AGAIN = (
    {"role": role, "content": text}
    for role, text in [("system", "Be brief."), ("user", "Hi?"), ("user", "So?")]
)
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Good.", "Bad."))
SHAREGPT = {
    "conversations": [{"from": "human", "value": "Hi?"}],
    "chosen": {"from": "gpt", "value": "Good."},
    "rejected": {"from": "gpt", "value": "Bad."},
}


def read(rows, **options):
    loaded = load_prompts(
        rows, PairColumnOptions(**options), accept=lambda some: [True] * len(some), columns=PairColumns
    )
    with closing(loaded):
        return [(one.prompt, one.columns["chosen"], one.columns["rejected"]) for one in loaded]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": [ASKS], "chosen": [GOOD], "rejected": [BAD]}, [ASKS]),
        ({"prompt": "Hi?", "chosen": [GOOD], "rejected": "Bad."}, "Hi?"),
        ({"chosen": [ASKS, GOOD], "rejected": [ASKS, BAD]}, [ASKS]),
        ({"chosen": [GOOD, ASKS, GOOD], "rejected": [GOOD, ASKS, BAD]}, [GOOD, ASKS]),
        ({"prompt": [ASKS], "chosen": [ASKS, GOOD], "rejected": [ASKS, BAD]}, [ASKS]),
        ({"prompt": [SYSTEM], "chosen": [ASKS, GOOD], "rejected": [ASKS, BAD]}, [SYSTEM, ASKS]),
        (
            {
                "prompt": "Hi?",
                "chosen": [SYSTEM, ASKS, GOOD],
                "rejected": [SYSTEM, ASKS, BAD],
                "messages": [ASKS, GOOD],
            },
            [SYSTEM, ASKS],
        ),
        ({"prompt": [ASKS], "chosen": [SYSTEM, ASKS, GOOD], "rejected": [SYSTEM, ASKS, BAD]}, [SYSTEM, ASKS]),
        (SHAREGPT, [ASKS]),
    ],
)
def test_layouts_of_messages(row, prompt, caplog):
    assert read([row]) == [(prompt, [GOOD], [BAD])]
    assert not [one for one in caplog.records if one.levelname == "WARNING"]


def test_layouts_of_text(caplog):
    long = "This reply has more than enough words to look like a passage."
    alpaca = {"instruction": "Add.", "input": "1 2", "chosen": "3", "rejected": long}
    assert read([alpaca]) == [("Add.\n1 2", "3", long)]
    named = {"context": "Hi?", "a": 1, "b": long}
    assert read([named], prompt_column="context", answer_column="a", rejected_column="b") == [
        ("Hi?", "1", long)
    ]
    assert read([{"chosen": "It is blue", "rejected": "It is red"}]) == [("It is", " blue", " red")]
    assert "will not see" not in caplog.text


@given(st.text("ab ", min_size=1).map("x".__add__), st.text("ab "), st.text("ab "))
def test_an_implicit_prompt_loses_no_text(start, first, second):
    ((prompt, chosen, rejected),) = read([{"chosen": f"{start}{first}", "rejected": f"{start}{second}."}])
    assert (prompt + chosen, prompt + rejected) == (f"{start}{first}", f"{start}{second}.")
    assert prompt.startswith(start.rstrip())


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_a_tables_cells_may_hold_messages(write, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([SHAREGPT, map(write, SHAREGPT.values())])
    assert read(tmp_path / "pairs.csv") == [([ASKS], [GOOD], [BAD])]


def test_a_prompt_under_an_unusual_name_is_pointed_out(caplog):
    read([{"story": "What is the capital of France?", "chosen": "It is Paris", "rejected": "It is Rome"}])
    assert "will not see column 'story'" in caplog.text


def test_a_table_of_implicit_pairs_is_known_by_its_header(tmp_path):
    (tmp_path / "pairs.csv").write_text("chosen, rejected\nIt is blue, It is red\n")
    assert [prompt for prompt, *_ in read(tmp_path / "pairs.csv")] == ["It is"]


def test_a_reply_that_is_other_json_stays_text():
    assert read([{"prompt": "Hi?", "chosen": '[{"value": 1}]', "rejected": '{"value": }'}]) == [
        ("Hi?", '[{"value": 1}]', '{"value": }')
    ]


def test_equal_sides_are_left_out_counted_and_named(caplog):
    equal = {"prompt": "Hi?", "chosen": "Good.", "rejected": [GOOD | {"id": 2}]}
    assert len(read([equal | {"rejected": "Bad."}, *[equal] * 11])) == 1
    assert "Left out 11 of 12 rows, whose two sides are equal, or one of them blank" in caplog.text
    assert "list[1];" in caplog.text and "list[10] and others" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi?", "completion": "Good."}, "needs a column 'rejected'.*--rejected-column"),
        ({"prompt": "Hi?", "chosen": "Good.", "rejected": None}, "'rejected' holds no reply"),
        ({"prompt": "Hi?", "chosen": " ", "rejected": "Bad."}, "only rows .* one of them blank"),
        ({"prompt": [ASKS_AGAIN], "chosen": [ASKS, GOOD], "rejected": [ASKS, BAD]}, "not this row's prompt"),
        ({"prompt": "", "chosen": "It is", "rejected": "It was"}, "the prompt is empty"),
        ({"story": "Hi?", "chosen": "Good.", "rejected": "Bad."}, "no prompt column.*--prompt-column"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt column"),
        ({"chosen": [ASKS, GOOD], "rejected": [ASKS_AGAIN, BAD]}, "different prompts"),
        (
            {"chosen": [ASKS, GOOD, ASKS, GOOD], "rejected": [ASKS, GOOD, ASKS_AGAIN, BAD]},
            "different prompts",
        ),
        ({"prompt": "Hi?", "chosen": "Good.", "rejected": "Good.\n"}, "only rows whose .* are equal"),
    ],
)
def test_rows_that_are_no_pair_are_refused(row, message):
    with pytest.raises(InputError, match=message):
        read([row])
