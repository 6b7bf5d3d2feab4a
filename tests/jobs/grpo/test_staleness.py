"""`max_staleness`, against the stock forward of the weights that each step started from."""

import copy
import threading

import pytest
import torch

from tests import enumerable, scenarios
from tests.rollout.vllm_stand_in import StandIn
from tests.tiny import stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import digit_share, logged, tune
from tetherlm.errors import InputError, RewardError
from tetherlm.rollout.generation import Generation
from tetherlm.trainer.trainer import Trainer


@pytest.mark.parametrize("lag", [4, 16])
def test_training_on_old_samples_ends_at_the_optimum_and_the_gauge_says_so(tmp_path, lag):
    reference = enumerable.save_reference(tmp_path / "reference")
    options = {"max_steps": 120, "learning_rate": 7e-3, "prompts_per_step": 1, "num_generations": 64}
    _, policy = enumerable.train(reference, tmp_path / "run", max_staleness=lag, **options)
    assert enumerable.distance_from_optimum(policy) < 0.05
    first, *_, last = logged(tmp_path / "run")
    assert last["objective_spread"] < 0.2 * first["objective_spread"]


def run_noting_weights(folder, **options):
    """The model after each number of steps."""
    model = tiny_model(num_hidden_layers=1)
    after = [copy.deepcopy(model)]

    def note(_):
        after.append(copy.deepcopy(after[0]))
        after[-1].load_state_dict(model.state_dict())

    tune(model, folder, tokenizer=tiny_tokenizer(), callback=note, learning_rate=0.03, **options)
    return after


def logps(model, samples):
    return [stock_logps(model, one["prompt_ids"], one["completion_ids"]) for one in samples]


def test_the_lag_is_exact_and_the_metrics_are_of_the_policy_that_sampled(tmp_path):
    after = run_noting_weights(tmp_path, max_staleness=2, max_steps=5)
    for done, row in enumerate(logged(tmp_path)):
        samples = [one for one in logged(tmp_path, "samples") if one["step"] == done + 1]
        start, sampler, current = (
            torch.stack([one.sum() for one in logps(after[steps], samples)])
            for steps in (0, max(0, done - 2), done)
        )
        assert row["kl"] == pytest.approx((sampler - start).mean().item(), abs=1e-4)
        assert row["objective"] == pytest.approx(row["reward"] - 0.05 * row["kl"])
        assert row["sampler_gap"] < 1e-4 and row["clip_share"] == 0
        gauge = (torch.tensor([one["reward"] for one in samples]) - 0.05 * (current - start)).view(-1, 4)
        assert row["objective_spread"] == pytest.approx(gauge.std(1).mean().item(), abs=1e-4)
        advantages = (gauge - gauge.mean(1, keepdim=True)).flatten().tolist()
        assert [one["advantage"] for one in samples] == pytest.approx(advantages, abs=1e-4)
    assert abs(row["kl"] - (current - start).mean()) > 0.05


def test_at_beta_0_ratios_to_the_sampler_are_clipped(tmp_path):
    after = run_noting_weights(tmp_path, max_staleness=1, max_steps=2, beta=0)
    samples = [one for one in logged(tmp_path, "samples") if one["step"] == 2]
    gain = 0.0
    for one, old, new in zip(samples, logps(after[0], samples), logps(after[1], samples), strict=True):
        ratio = (new - old).exp()
        gain += torch.minimum(ratio * one["advantage"], ratio.clamp(0.8, 1.2) * one["advantage"]).sum().item()
    assert logged(tmp_path)[1]["loss"] == pytest.approx(-gain / (12 * 6), abs=1e-5)
    assert logged(tmp_path)[1]["clip_share"] > 0


def test_a_sampler_that_is_wrong_still_shows(inputs, tmp_path, monkeypatch):
    add = Generation.add_sampled
    monkeypatch.setattr(Generation, "add_sampled", lambda self, token, logp: add(self, token, logp - 0.25))
    tune(inputs / "model", tmp_path, max_staleness=1, max_steps=2)
    assert [row["sampler_gap"] for row in logged(tmp_path)] == pytest.approx([0.25] * 2, abs=1e-4)


def test_a_step_is_taken_while_the_next_ones_rewards_run_and_none_is_computed_in_vain(inputs, tmp_path):
    taken, judged = threading.Semaphore(0), []

    def judge(completions, trainer_state):
        judged.append(trainer_state.global_step)
        assert not trainer_state.global_step or taken.acquire(timeout=60)
        return digit_share(completions)

    tune(inputs / "model", tmp_path, reward=judge, max_staleness=1, callback=lambda _: taken.release())
    assert sorted(judged) == [0, 1, 2]


@pytest.mark.parametrize("environment", [False, True])
def test_a_failed_reward_and_a_longer_run_lose_no_prompt(inputs, tmp_path, environment):
    broken = [3]

    def judge(completions, trainer_state):
        assert trainer_state.global_step not in broken
        return scenarios.noisy(completions)

    def train(name, steps):
        changes = {"environment_factory": Numbered} if environment else {}
        tune(inputs / "model", tmp_path / name, reward=judge, max_staleness=2, max_steps=steps, **changes)

    with pytest.raises(RewardError, match="AssertionError"):
        train("resumed", 5)
    assert scenarios.record(tmp_path / "resumed")["checkpoint_step"] == (1 if environment else 3)
    broken.clear()
    for name, steps in (("resumed", 4), ("resumed", 6), ("whole", 6)):
        train(name, steps)
    scenarios.assert_same_weights(tmp_path / "resumed", tmp_path / "whole")
    samples = logged(tmp_path / "resumed", "samples")
    assert samples == logged(tmp_path / "whole", "samples")
    assert sorted(one["row"] for one in samples[::4]) == sorted([*range(7)] * 2)


def test_a_stop_does_not_wait_for_the_episodes_that_a_server_is_sampling_ahead(inputs, tmp_path, monkeypatch):
    ahead, judging, released, gave_up = (threading.Event() for _ in range(4))

    class Slow(Numbered):
        def get_reward(self):
            if ahead.is_set():
                judging.set()
                if not released.wait(20):
                    gave_up.set()

    def interrupted(*_, **__):
        assert judging.wait(60)
        raise KeyboardInterrupt

    def after_a_step(_):
        ahead.set()
        monkeypatch.setattr(Trainer, "forward_backward", interrupted)

    options = {"environment_factory": Slow, "max_concurrent_episodes": 1, "prompts_per_step": 1}
    options |= {"max_staleness": 1, "num_generations": 2}
    with StandIn(inputs / "model") as server, pytest.raises(KeyboardInterrupt):
        tune(inputs / "model", tmp_path, vllm_server_base_url=server.url, callback=after_a_step, **options)
    released.set()
    assert not gave_up.is_set() and scenarios.record(tmp_path)["checkpoint_step"] == 1


class Numbered:
    def reset(self, seed):
        self.number = seed % 10
        return str(self.number)

    def get_reward(self):
        return self.number


@pytest.mark.parametrize(
    "conflict",
    [
        {"num_iterations": 2},
        {"dynamic_sampling": 1},
        {"target_kl": 1},
        {"kl": "k3-loss"},
        {"advantage_function": list},
    ],
    ids=lambda conflict: next(iter(conflict)),
)
def test_what_cannot_be_combined_with_it_is_refused_by_name(tmp_path, conflict):
    with pytest.raises(InputError, match=f"max_staleness .* cannot be used with {next(iter(conflict))} "):
        tune("unused", tmp_path, max_staleness=1, **conflict)
