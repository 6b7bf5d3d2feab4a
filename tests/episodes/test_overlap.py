"""Resets and rewards side by side. Calls meet at barriers, so a test that passes has seen them overlap."""

import asyncio
import random
import threading
from itertools import count

import pytest

import tetherlm
from tests.scenarios import assert_equal_to_rounding
from tests.tuning import PROMPTS, digit_share, logged, tune
from tetherlm.episodes import drivers
from tetherlm.episodes.runner import EpisodeRunner
from tetherlm.episodes.seeding import Seeding
from tetherlm.errors import InputError, RewardError
from tetherlm.rollout.generation import Generation

PATIENCE = 60


@pytest.fixture
def train(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "_PAUSE_SECONDS", (0, 0))

    def train(name="run", **options):
        tune(inputs / "model", tmp_path / name, **{"max_steps": 1, "max_completion_length": 3} | options)
        return logged(tmp_path / name, "samples")

    return train


def environment(reset, **methods):
    return type("Server", (), {"reset": lambda _, prompt, seed: reset(prompt, seed), **methods})


def test_resets_overlap_and_decoding_does_not_wait_for_the_slowest(train, monkeypatch):
    calls, together, decoding, add = count(), threading.Barrier(11), threading.Event(), Generation.add_sampled
    monkeypatch.setattr(Generation, "add_sampled", lambda *arguments: decoding.set() or add(*arguments))

    def reset(_, seed):
        if next(calls):  # The first runs alone, to show that it draws no global random number.
            together.wait(PATIENCE)
            assert decoding.wait(PATIENCE)
        return "1" * (seed % 9)

    assert len(train(environment_factory=environment(reset))) == 12 == next(calls)


def test_a_reset_that_only_later_draws_from_the_global_generators_still_gives_a_group_one_task(train):
    def reset(prompt, _):
        return str(random.random()) if prompt == "why" else None

    options = {"environment_factory": environment(reset), "prompts_per_step": 7}
    first, second = (
        {tuple(one["prompt_ids"]) for one in train(name, **options, max_concurrent_episodes=limit)}
        for name, limit in (("all", None), ("few", 3))
    )
    assert len(first) == 7 and first == second


def test_a_call_is_repeated_alone_if_it_drew_beside_others():
    seeding = Seeding()
    assert seeding.call("kind", 0, [lambda: "quiet"]) == "quiet" and not seeding.draws["kind"]
    assert seeding.call("kind", 5, [random.random, random.random]) == random.Random(6).random()
    assert seeding.draws["kind"]


def test_an_environment_is_rewarded_once_though_other_code_draws_meanwhile(train):
    calls = count()

    def get_reward(self):
        if next(calls):
            random.random()  # As another episode's tool would, or a client before it tries again.
        self.asked = getattr(self, "asked", 0) + 1
        return self.asked

    server = environment(lambda *_: None, get_reward=get_reward)
    samples = train(environment_factory=server, reward=None, max_concurrent_episodes=3)
    assert [one["reward"] for one in samples] == [1] * 12


def test_a_close_that_draws_takes_no_number_from_a_reset(train):
    closes, resetting, drew = count(), threading.Event(), threading.Event()

    def reset(*_):
        drew.clear()
        resetting.set()
        drew.wait(0.02)
        resetting.clear()
        return str(random.random())

    def close(_):
        if next(closes) == 0 and resetting.wait(0.3):
            random.random()
            drew.set()

    server = environment(reset, close=close)
    samples = train(environment_factory=server, reward="length", max_concurrent_episodes=2)
    assert len({tuple(one["prompt_ids"]) for one in samples}) == 3


@pytest.mark.parametrize("is_async", [False, True])
def test_an_environment_whose_reward_fails_leaves_the_others_scored_whatever_the_limit(train, is_async):
    class Server:
        def reset(self, prompt):
            self.prompt = prompt

        def get_reward(self):
            return 1 / (self.prompt != "why")

    class AsyncServer(Server):
        async def get_reward(self):
            return super().get_reward()

    options = {"prompts": PROMPTS[4:], "reward": None, "on_reward_error": "skip"}
    for name, limit in (("all", None), ("few", 2)):
        server = AsyncServer if is_async else Server
        samples = train(name, environment_factory=server, max_concurrent_episodes=limit, **options)
        assert {(one["prompt"], one["reward"]) for one in samples} == {("12 34", 1), ("why", None), ("x.", 1)}


def test_results_do_not_depend_on_the_limits_which_hold(train, tmp_path):
    now_open, most_open = set(), []

    def reward(completions, log_metric, log_extra):
        log_metric("length", sum(map(len, completions)) / len(completions))
        log_extra("upper", [text.upper() for text in completions])
        return digit_share(completions)

    class Server:
        def reset(self, seed):
            now_open.add(self)
            most_open.append(len(now_open))
            self.number = seed % 10
            return "1" * self.number

        async def get_reward(self):
            assert self in now_open
            return self.number

        def close(self):
            now_open.remove(self)

    options = {"environment_factory": Server, "reward": [reward, "length"], "max_steps": 2}
    train("plain", **options)
    assert max(most_open) == 12
    most_open.clear()
    train("limited", **options, max_concurrent_episodes=3, reward_concurrency=2)
    assert len(most_open) == 24 and max(most_open) <= 3 and not now_open
    assert_equal_to_rounding(tmp_path / "limited", tmp_path / "plain")


def test_plain_rewards_share_the_threads_a_completion_a_call_and_fail_one_by_one(train):
    together, running, most = threading.Barrier(4), set(), []

    def meet():
        running.add(threading.get_ident())
        most.append(len(running))
        together.wait(PATIENCE)
        running.remove(threading.get_ident())
        return 1.0

    def judge(prompts):
        meet()
        return [1 / (prompt != "why") for prompt in prompts]

    server = environment(lambda *_: None, get_reward=lambda _: meet())
    options = {"prompts": PROMPTS[4:], "reward_concurrency": 4, "on_reward_error": "skip"}
    samples = train(reward=judge, environment_factory=server, **options)
    assert len(most) == 24 and max(most) == 4
    assert {(one["prompt"], one["reward"]) for one in samples} == {("12 34", 2), ("why", None), ("x.", 2)}


def test_a_reward_that_hangs_in_a_thread_times_out(train):
    released = threading.Event()
    with pytest.raises(RewardError, match=r"timed out after 0\.05 s.* for a completion of"):
        train(reward=lambda completions: released.wait(), reward_concurrency=2, reward_timeout=0.05)
    released.set()


def test_async_rewards_of_episodes_that_end_apart_are_awaited_together(train):
    calls, together = count(), asyncio.Barrier(3)

    async def get_reward(_):
        if next(calls):
            await asyncio.wait_for(together.wait(), PATIENCE)
        return 1.0

    server = environment(lambda *_: None, get_reward=get_reward)
    samples = train(environment_factory=server, reward=None, prompts_per_step=1, max_concurrent_episodes=4)
    assert [one["reward"] for one in samples] == [1] * 4


def test_a_reset_that_fails_twice_is_tried_again_with_the_same_seed(train):
    failures = [KeyError, KeyError]

    def reset(_, seed):
        if failures:
            raise failures.pop()
        return str(seed)

    server = environment(reset)
    assert train("flaky", environment_factory=server) == train("sound", environment_factory=server)


@pytest.mark.parametrize(
    ("on_why", "option", "error", "message"),
    [
        (lambda: 1 / 0, "on_reward_error", RewardError, "Server.reset raised ZeroDivisionError.*three times"),
        (lambda: "x" * 10**4, "on_long_prompt", InputError, "do not fit.*--on-long-prompt skip"),
    ],
    ids=["fails", "too long"],
)
def test_a_bad_reset_stops_the_run_or_skips_its_group(
    train, inputs, tmp_path, capsys, on_why, option, error, message
):
    server = environment(lambda prompt, _: on_why() if prompt == "why" else None)
    options = {"environment_factory": server, "prompts": PROMPTS[4:], "prompts_per_step": 1, "max_steps": 3}
    with pytest.raises(error, match=message):
        train("stopped", **options)
    options |= {option: "skip", "eval_prompts": PROMPTS[5:6], "target_kl": 1}
    assert sorted(one["row"] for one in train(**options)) == [0] * 4 + [2] * 4
    assert sorted(row["reward"] is None for row in logged(tmp_path / "run")) == [False, False, True]
    assert "The prompt was skipped" in capsys.readouterr().err
    task = {"prompts": PROMPTS, "reward": "length", "environment_factory": server, option: "skip"}
    assert tetherlm.evaluate(model=inputs / "model", max_completion_length=2, **task)["prompts"] == 6


def test_a_long_wait_is_logged_and_explained_once(train, tmp_path, capsys, monkeypatch):
    run = EpisodeRunner.run

    def slow(*arguments):
        result = run(*arguments)
        result.waited = {"rewards": 9000.0, "resets": 1000.0}
        return result

    monkeypatch.setattr(EpisodeRunner, "run", slow)
    rows = []
    train(max_steps=2, callback=rows.append)
    assert capsys.readouterr().err.count("waiting for rewards. A higher --reward-concurrency") == 1
    assert rows[0]["waiting_seconds"] == 10000
