import json
import math
import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewards.making import batch, reward_set
from tetherlm.errors import InputError
from tetherlm.rewards.numbers import last_number


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("so 3 + 4 = 7.", "7"),
        ("#### 1,234", "1234"),
        ("$1,234,567.50", "1234567.5"),
        ("-$5", "-5"),
        ("$-5", "-5"),
        ("it is \N{MINUS SIGN}€2.5", "-2.5"),
        ("答案是-5", "-5"),
        ("x=-.5", "-0.5"),
        ("10-5", "5"),
        ("answer:-5", "-5"),
        ("**-5**", "-5"),
        ("(2+3)-4", "4"),
        ("- 5 apples", "5"),
        ("1,2,3", "3"),
        ("wait...5", "5"),
        ("007", "7"),
        ("50%", "50"),
        ("1e-05", "0.00001"),
        ("3/4", "0.75"),
        (r"\boxed{-\frac{3}{4}}", "-0.75"),
        (r"\$1{,}000", "1000"),
        ("12345678901234567890123456789012345678901", "12345678901234567890123456789012345678901"),
    ],
)
def test_the_last_number(text, number):
    assert last_number(text) == Decimal(number)


@given(st.decimals(-(10**12), 10**12, places=2), st.sampled_from(["{:,}", "{}", "${:,}", "1 or {:,} kg."]))
def test_numbers_as_python_formats_them(number, form):
    assert last_number("It is " + form.format(number)) == number


@given(st.text("0123456789-,./e$ \\{}٣^²½=x"))
def test_any_completion_gets_0_or_1(text):
    assert reward_set("number")(batch(text, "0/0", "1/0", answer=7)).total in ([0, 0, 0], [1, 0, 0])


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\boxed{7} cm^2", 7),
        ("7 cm^2", 7),
        ("7 m²", 7),
        (r"\boxed{864 \mbox{ inches}^2}", 864),
        (r"\boxed{90^\circ}", 90),
        (r"\frac34", 0.75),
        (r"\dfrac 3{4}", 0.75),
        ("1 1/2", 1.5),
        (r"-1\frac{1}{2}", -1.5),
        ("1½", 1.5),
        (r"4.5 \times 10^{3}", 4500),
        ("4.5×10⁻³", 0.0045),
        (r"10\,000", 10000),
        ("1 234", 1234),
        ("1\u202f234.5", 1234.5),
        ("1,00,000", 100000),
        (r"\boxed{- 5}", -5),
        (r"\boxed{x = \frac{1}{2} = 0.5}", 0.5),
        (r"Put it in \boxed{}: \boxed{3}, no, \boxed{7} after 2 tries. \boxed{1", 7),
        (r"$-\,5$", -5),
        ("2 plus 2 is 4", 4),
        ("f(2) = 5", 5),
        ("The cost (5)", 5),
        ("3 men", 3),
        ("30 sec", 30),
        ("8 oz", 8),
        ("3 tan shirts", 3),
        ("She has 3 bags of 4, so she pays $12/week.", 12),
    ],
)
def test_number_reads_a_form_alike_in_a_completion_and_in_an_answer(text, number):
    assert reward_set("number")(batch(text, answer=number)).total == [1]
    assert reward_set("number")(batch(str(number), str(number + 1), answer=text)).total == [1, 0]


NOT_ONE_NUMBER = [r"3\sqrt{2}", "(1,5)", "3,5", "1.234,5", "0,125", "1,2345", "2^3", r"\frac{\pi}{2}", "52_8"]
NOT_ONE_NUMBER += [r"2\pi", "3:45", "1/2/3", "2pi", r"0.\overline{3}", "cos 30", "log(100)", r"\cot 45"]
NOT_ONE_IF_ALONE = [
    "2k",
    "6+9i",
    "1, 2",
    "3 or 5",
    "x < 5",
    "x >= 5",
    "x != 5",
    "x+y=5",
    "x=2, y=3",
    "(12,102)",
    "5!",
    "f(2)",
    "g'(-2)",
    "x2",
    "2 xy",
    "3 abc",
    "2 sin x",
]


@pytest.mark.parametrize("answer", NOT_ONE_NUMBER + NOT_ONE_IF_ALONE)
def test_an_expression_or_an_ambiguous_comma_is_a_bad_row_that_points_to_math(answer):
    for text in (answer, rf"Add 1 and 1 to get $\boxed{{{answer}}}$, in 2 steps."):
        with pytest.raises(InputError, match=r"line 9: the answer is .*ambiguous.*the reward 'math'"):
            reward_set("number").check_row({"answer": text}, "line 9")


def test_number_does_not_pay_for_part_of_an_expression():
    texts = [*NOT_ONE_NUMBER, *(rf"\boxed{{{text}}}" for text in NOT_ONE_IF_ALONE), r"\boxed{1} or \boxed{2}"]
    for text in texts:
        parts = [{"answer": digits} for digits in re.findall(r"\d+", text)]
        assert not any(reward_set("number")(batch(*[text] * len(parts), columns=parts)).total), text


@pytest.mark.parametrize("answer", ["2 * 617 = 1234 eggs in 2 boxes\n#### 1,234", 1234, 1234.0, " $1,234.00"])
def test_number(answer):
    completions = ["1234", "5 then $1,234.0", "1234 then 5", "-1234", "no idea", ""]
    assert reward_set("number")(batch(*completions, answer=answer)).total == [1, 1, 0, 0, 0, 0]


def test_number_reads_every_gsm8k_answer(public_data):
    lines = (public_data / "gsm8k_train.jsonl").read_text().splitlines()
    columns = [json.loads(line) for line in lines]
    right = [int(row["answer"].split("####")[1].replace(",", "")) for row in columns]
    assert set(reward_set("number")(batch(*map(str, right), columns=columns)).total) == {1}
    assert set(reward_set("number")(batch(*(str(n + 1) for n in right), columns=columns)).total) == {0}


def test_number_accepts_every_gsm8k_solution(public_data):
    columns = [json.loads(line) for line in (public_data / "gsm8k_test.jsonl").read_text().splitlines()]
    assert (
        reward_set("number")(batch(*(row["answer"] for row in columns), columns=columns)).total == [1] * 1319
    )


@pytest.mark.parametrize("answer", ["Paris", "3 apples #### none", "", None, True, math.nan, [4], "1/0"])
def test_an_answer_with_no_number_is_a_bad_row(answer):
    with pytest.raises(InputError, match=r"tasks.csv, line 9: the answer is .* needs a number"):
        reward_set("number").check_row({"answer": answer}, "tasks.csv, line 9")


@pytest.mark.parametrize("spec", ["number", "exact"])
def test_beside_another_reward_rows_with_no_answer_are_unscored_and_counted(spec, caplog):
    rewards = reward_set(spec, "finished")
    rows = [{"answer": 7}, {}, {"answer": None}, {"answer": " "}, {"answer": math.nan}]
    for row in rows:
        rewards.check_row(row, "line 1")
    rewards.check_columns(["answer"])
    assert "Such rows: 4." in caplog.text
    scores = rewards(batch(*"77777", columns=rows))
    assert (scores.by_function[spec], scores.total) == ([1, None, None, None, None], [2, 1, 1, 1, 1])


def test_beside_another_reward_a_row_that_nothing_scores_or_a_bad_answer_is_still_refused():
    with pytest.raises(InputError, match="the answer is None"):
        reward_set("number", "exact").check_row({}, "line 1")
    with pytest.raises(InputError, match="the answer is 'Paris'"):
        reward_set("number", "finished").check_row({"answer": "Paris"}, "line 1")


def test_exact():
    assert reward_set("exact")(batch(" 007\n", "7", "007.", answer="007 ")).total == [1, 0, 0]
    assert reward_set("exact")(batch("7", answer=7)).total == [1]
    with pytest.raises(InputError, match="line 2: the answer is None"):
        reward_set("exact").check_row({}, "line 2")


@pytest.mark.parametrize("spec", ["number", "exact", "math"])
def test_a_missing_answer_column_is_refused(spec):
    reward_set(spec).check_columns(["answer"])
    with pytest.raises(InputError, match=r"no answer column.*'topic'.*--answer-column"):
        reward_set(spec).check_columns(["topic"])


def test_regex_is_found_anywhere_and_may_hold_colons():
    assert reward_set(r"regex:a:\d.py:f")(batch("x\na:1.py:f y", "a:b")).total == [1, 0]


def test_finished():
    assert reward_set("finished")(batch("a", "b", finished=[False, True])).total == [0, 1]


def test_length():
    scores = reward_set("length", max_completion_length=15)(batch("", "abc", "a" * 15))
    assert scores.total == pytest.approx([0, -0.5, -1])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("5 million", "It is 5,000,000.", "It is 5."),
        ("2500000", r"\boxed{2.5 \text{ million}}", "2.5 billion"),
        ("5", "So 5 million people.", "5,000,000"),
    ],
)
def test_number_reads_words_of_scale(answer, right, wrong):
    assert reward_set("number")(batch(right, wrong, answer=answer)).total == [1, 0]
