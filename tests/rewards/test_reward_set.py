import asyncio
import copy
import functools
import json
import math
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewards.making import batch, reward_set
from tetherlm.errors import InputError, RewardError
from tetherlm.rewards.reward_set import RewardScores

MESSAGES = [{"role": "user", "content": "hi"}]


def returning(values):
    def fixed(completions):
        return values

    return fixed


def test_a_function_gets_trls_keywords_once_in_the_callers_thread():
    calls = []

    def reward(**kwargs):
        calls.append((threading.get_ident(), kwargs))
        return [0, 0]

    rewards = reward_set(reward)
    rewards.check_columns(["answer", "rare"])
    rewards(batch("a", "b", prompts=["text", MESSAGES], columns=[{"answer": 1}, {"answer": 2, "tag": "x"}]))
    ((thread, given),) = calls
    state = given.pop("trainer_state")
    assert (thread, state.global_step, state.max_steps) == (threading.get_ident(), 3, 10)
    assert callable(given.pop("log_metric")) and callable(given.pop("log_extra"))
    assert given == {
        "prompts": ["text", MESSAGES],
        "completions": ["a", [{"role": "assistant", "content": "b"}]],
        "completion_ids": [[97], [98]],
        "answer": [1, 2],
        "tag": [None, "x"],
        "rare": [None, None],
    }


def test_it_gets_only_what_it_accepts_also_through_a_decorator():
    def reward(answer, *, scale=10):
        return [value * scale for value in answer]

    @functools.wraps(reward)
    def decorated(*args, **kwargs):
        return reward(*args, **kwargs)

    assert reward_set(reward, decorated)(batch("a", answer=2)).total == [40]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, solution: 0, "'solution'.*Did you mean 'solutions'"),
        (lambda completion: 0, "'completion'.*Did you mean 'completions'"),
        (lambda answer, **kwargs: 0, "'answer'.*--answer-column"),
    ],
)
def test_a_required_argument_with_no_column_is_refused(reward, message):
    with pytest.raises(InputError, match=message):
        reward_set(reward).check_columns(["solutions"])


def test_changing_its_arguments_reaches_neither_the_batch_nor_other_rewards():
    def careless(prompts, completions, completion_ids, tests, trainer_state):
        for prompt, completion, ids, cases in zip(prompts, completions, completion_ids, tests, strict=True):
            prompt[0]["content"] += completion.pop()["content"]
            ids.clear()
            cases["inputs"].append(0)
        trainer_state.global_step += 1
        return [len(prompt[0]["content"]) + trainer_state.global_step for prompt in prompts]

    rows = batch("a", "b", prompts=[MESSAGES] * 2, columns=[{"tests": {"inputs": []}}] * 2)
    before = copy.deepcopy(rows)
    assert reward_set(careless, careless)(rows).by_function == {"careless": [7, 7], "careless_2": [7, 7]}
    assert rows == before


SCORES = st.lists(st.none() | st.floats(-1e6, 1e6), min_size=3, max_size=3)


@given(SCORES, SCORES, st.lists(st.floats(-5, 5), min_size=2, max_size=2))
def test_the_total_is_the_weighted_nansum_and_unscored_only_if_no_reward_scored(first, second, weights):
    scores = reward_set(returning(first), returning(second), reward_weights=weights)(batch("a", "b", "c"))
    table = np.array([first, second], dtype=float).T
    expected = np.where(np.isnan(table).all(1), np.nan, np.nansum(table * weights, axis=1))
    np.testing.assert_allclose(np.array(scores.total, dtype=float), expected)
    assert list(scores.by_function.values()) == [first, second]


@pytest.mark.parametrize(
    "values",
    [(True, 0), np.array([1, 0]), np.array([[1.0], [0.0]]), [np.bool_(1), Fraction(0)], iter([1.0, 0.0])],
)
def test_any_sequence_of_numbers_will_do(values):
    assert json.dumps(reward_set(returning(values))(batch("a", "b")).total) == "[1.0, 0.0]"


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e39, 10**400, "0.5", {"score": 1}, 1j])
def test_a_bad_value_is_named_with_its_function_and_row(value, caplog):
    rewards = (returning([1, value]), "finished")
    with pytest.raises(RewardError, match=r"'fixed' returned .* for tasks.jsonl, line 2 ") as caught:
        reward_set(*rewards)(batch("a", "b\x1b[2J"))
    assert repr(value)[:10] in str(caught.value)
    assert str(caught.value).isprintable()
    scores = reward_set(*rewards, on_reward_error="skip")(batch("a", "b"))
    assert scores.total == [2, None]
    assert scores.by_function == {"fixed": [1, None], "finished": [1, 1]}
    assert "line 2" in caplog.text


def divides_by_zero(completions):
    return [1 / 0]


async def fails_later(completions):
    raise KeyError("score")


async def exits(completions):
    sys.exit(3)


async def fails_lazily(completions):
    return (1 / 0 for _ in completions)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (returning(0.5), "returned 0.5, not a list"),
        (returning(None), "returned None, not a list"),
        (returning("10"), "returned '10', not a list"),
        (returning({0: 1, 1: 1}), "not a list"),
        (returning([1]), "returned 1 values, not 2"),
        (returning(iter(int, 1)), "values, not 2"),
        (divides_by_zero, r"ZeroDivisionError: division by zero \(.*test_reward_set.py, line \d+\)"),
        (fails_later, "raised KeyError: 'score'"),
        (fails_lazily, "raised ZeroDivisionError"),
        (exits, "raised SystemExit: 3"),
        (lambda completions: sys.exit(), "raised SystemExit"),
        (lambda log_extra: log_extra("note", [1]) or [0, 0], "log_extra 1 values of 'note'"),
        (lambda log_metric: log_metric("m", "high"), "takes one number, not 'high'"),
    ],
)
def test_a_failed_call_stops_or_leaves_its_rows_unscored(reward, message):
    with pytest.raises(RewardError, match=f"{message}.*tasks.jsonl, line 1.*--on-reward-error skip"):
        reward_set(reward)(batch("a", "b"))
    scores = reward_set(reward, "finished", on_reward_error="skip")(batch("a", "b"))
    assert scores.total == [None, None]
    assert scores.extras == {}


def test_skipped_failures_are_counted_without_flooding(caplog):
    rewards = reward_set(divides_by_zero, on_reward_error="skip")
    for _ in range(20):
        rewards(batch("a"))
    assert len(caplog.records) == 5
    assert "failure 16 of this reward" in caplog.text


def test_ctrl_c_is_never_skipped():
    def interrupted(completions):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reward_set(fails_later, interrupted, on_reward_error="skip")(batch("a"))


@pytest.mark.parametrize(
    ("reward", "fields", "hint"),
    [
        (lambda completions: [completions[0][0]["content"]], {}, r'are strings here.*"role": "user"'),
        (lambda completions: [completions[1][0]["content"]], {}, "are strings here"),
        (lambda completions: [completions[0][0].get("content")], {}, "are strings here"),
        (lambda completions: [completions[0].strip()], {"prompts": [MESSAGES] * 2}, r"completion\[0\]"),
        (lambda completions: [completions[0].strip()], {"messages": [MESSAGES] * 2}, r"completion\[-1\]"),
    ],
)
def test_taking_strings_for_messages_or_messages_for_strings_is_explained(reward, fields, hint):
    with pytest.raises(RewardError, match=hint):
        reward_set(reward)(batch("a", "", **fields))


def test_a_weight_that_overflows_is_blamed_and_not_the_reward():
    with pytest.raises(InputError, match=r"--reward-weights\) has 1e\+300"):
        reward_set("finished", reward_weights=1e300)
    with pytest.raises(RewardError, match="Lower --reward-weights"):
        reward_set(returning([1e30]), reward_weights=-1e10)(batch("a"))


def test_with_no_rewards_every_total_is_zero():
    rewards = reward_set()
    rewards.prepare("cpu")
    assert (rewards.labels, rewards.working_bytes()) == ([], 0)
    assert rewards(batch("a", "b")) == RewardScores([0.0, 0.0], {}, {}, {})


def test_an_empty_batch_calls_nothing():
    assert reward_set(divides_by_zero)(batch()).total == []


def test_logged_metrics_and_extras_are_strict_json():
    def reward(log_metric, log_extra):
        for value in (1, np.float32(2), math.nan):
            log_metric("parsed", value)
        log_extra("found", [np.int64(4), math.inf])
        log_extra("kind", [{"a": Fraction(1, 2)}])
        log_extra("kind", ["b"])
        return [0, 0]

    scores = reward_set(reward)(batch("a", "b"))
    assert scores.metrics == {"parsed": 1.5}
    assert scores.extras == {"found": [4, None], "kind": [{"a": "1/2"}, "b"]}


@pytest.mark.parametrize("inside_a_loop", [False, True])
def test_async_rewards_run_side_by_side_on_one_loop_for_the_whole_run(inside_a_loop):
    queue = asyncio.Queue()

    async def takes(completions):
        return [await queue.get()]

    class Gives:
        async def __call__(self, completions):
            await queue.put(5)
            return [None]

    rewards = reward_set(takes, "finished", Gives(), reward_timeout=30)

    def two_steps():
        return [rewards(batch("a")).total for _ in range(2)]

    async def as_in_a_notebook():
        return two_steps()

    assert (asyncio.run(as_in_a_notebook()) if inside_a_loop else two_steps()) == [[6], [6]]
