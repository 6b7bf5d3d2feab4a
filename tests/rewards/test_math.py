import gc
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

from tests.rewards.making import batch, reward_set
from tetherlm.errors import InputError, RewardError
from tetherlm.rewards import expressions
from tetherlm.rewards.failure import TimedOut

MONSTER = r"\boxed{9^{9^{9^9}}}"


@pytest.fixture(scope="module")
def maths():
    return reward_set("math")


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"3\sqrt{2}", r"So it is $\boxed{\sqrt{18}}$ in 2 ways.", r"\boxed{2}"),
        ("3", "3", r"3\sqrt{2}"),
        ("(1,5)", r"The point is $(1, 5)$.", r"\boxed{(5,1)}"),
        ("2, 1", r"$\boxed{1}$ or $\boxed{2}$", r"\boxed{2}"),
        (r"Take 2 from 9: $\boxed{7}$, after 1 step.", r"\boxed{3} was wrong. It is \boxed{7}", "1"),
        ("3 + 4 = 7 eggs in 2 boxes\n#### 7", "$3 + $5 is too much\n#### 7", "2"),
        ("The answer is 7.", "<think>maybe 3</think><answer>7</answer>", ""),
        ("7 apples", "**7**", "\udc80 8"),
        (1e-05, "0.00001", "-5"),
        ("4.5e33", r"\boxed{4.5e33}", r"\boxed{4.5e32}"),
        (4.5e33, "The mass is 4.5E+33 grams.", "The mass is 4.5e3 grams."),
        ("x = 4.5e33", r"\boxed{4.5 \times 10^{33}}", "4.5"),
        ("-1.6e-19", r"\boxed{-1.6 \times 10^{-19}}", r"\boxed{-3e-19}"),
        (r"6.02 \times 10^{23}", r"\boxed{6.02e23}", r"\boxed{6.03 \times 10^{23}}"),
        ("2e-3", "So it is 2e-3 metres.", "0.02"),
        ("2.5e-3", r"\boxed{0.0025}", "0.025"),
        ("4500", r"\boxed{4.5e3}", r"\boxed{4.5e2}"),
        ("2e - 1", r"\boxed{2e-1}", "0.2"),
        (r"\frac{2e+1}{2}", r"\boxed{e + \frac12}", "10"),
        ("2", r"\boxed{2 \text{ cm}}", r"\boxed{2ab}"),
        ("250", r"\boxed{250kg}", r"\boxed{250t}"),
        ("2ab", r"\boxed{2ba}", r"\boxed{2}"),
        ("3t", r"So it is $3t$.", r"\boxed{3}"),
        ("5 m", r"\boxed{5}", r"\boxed{5c}"),
        ("0.0000001", r"\boxed{10^{-7}}", r"\boxed{0.0000002}"),
        (r"\frac13", r"\boxed{0.333333}", r"\boxed{0.33}"),
        ("Evelyn", "Evelyn", r"\boxed{\text{Navin}}"),
    ],
)
def test_final_answers_are_compared_as_expressions(maths, answer, right, wrong):
    assert maths(batch(right, wrong, answer=answer)).total == [1, 0]


def test_math500(maths, public_data):
    """Every fifth problem, to keep the suite quick."""
    rows = [json.loads(line) for line in (public_data / "math500.jsonl").read_text().splitlines()]
    solutions = [row["solution"] for row in rows[::5]]
    assert maths(batch(*solutions, columns=rows[::5])).total == [1] * 100
    assert sum(maths(batch(*solutions, columns=rows[1::5])).total) <= 1


@pytest.mark.parametrize("answer", [" ", None, math.nan, [4], "Work first.\n####", "It is in room B12"])
def test_an_answer_with_no_expression_is_a_bad_row(maths, answer):
    with pytest.raises(InputError, match=r"line 9: the answer is .* needs an expression"):
        maths.check_row({"answer": answer}, "line 9")


def test_a_monstrous_expression_scores_0_in_any_thread_and_leaves_no_process(monkeypatch, caplog):
    monkeypatch.setattr(expressions, "SECONDS_PER_COMPARISON", 0.5)
    before, rewards = set(psutil.Process().children()), reward_set("math")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards, batch(MONSTER, "1", MONSTER, answer=1)).result().total == [0, 1, 0]
    assert caplog.text.count("gave up comparing") == 1
    del rewards
    gc.collect()
    assert set(psutil.Process().children()) <= before


def test_a_timeout_while_waiting_for_a_verdict_ends_the_process_too():
    before, verifier = set(psutil.Process().children()), expressions.Verifier()
    assert verifier.equal("1", "1")
    verifier._process.stdout.readline = mock.Mock(side_effect=TimedOut)
    with pytest.raises(TimedOut):
        verifier.equal("1", MONSTER)
    assert set(psutil.Process().children()) <= before


def test_closing_reaps_the_process():
    before, rewards = set(psutil.Process().children()), reward_set("math")
    rewards.close()
    assert rewards(batch("1", answer=1)).total == [1]
    assert set(psutil.Process().children()) - before
    rewards.close()
    assert set(psutil.Process().children()) <= before


def test_a_broken_installation_is_an_error_and_not_a_reward_of_0(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RewardError, match="math-verify ended with status 3"):
        reward_set("math")(batch("1", answer=1))


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(InputError, match=r"needs the 'math' extra"):
        reward_set("math")
