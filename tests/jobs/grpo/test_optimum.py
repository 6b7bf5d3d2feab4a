"""Against exact enumeration: the expected gradient, and where the whole trainer ends."""

from itertools import combinations
from unittest import mock

import pytest
import torch

from tests import enumerable
from tests.enumerable import BETA, COMPLETIONS, LENGTH, PROMPT
from tests.jobs.grpo.given_rollout import Given, flat, gradient_of, nearby, run_on
from tests.tuning import logged
from tetherlm.jobs.grpo.step import GrpoJob

TASK_REWARDS = enumerable.reward(COMPLETIONS)


def expected_gradient(kl, policy, reference, rewards):
    """The trainer's gradient for every possible group of two, each weighted by its probability."""
    chances = enumerable.log_probabilities(policy).exp().tolist()
    pairs = [*combinations(range(len(COMPLETIONS)), 2), *((row, row) for row in range(len(COMPLETIONS)))]
    shares = [len(pairs) * chances[first] * chances[second] * len({first, second}) for first, second in pairs]
    rows, weigh = [row for pair in pairs for row in pair], GrpoJob._weigh

    def by_probability(job, groups):
        weigh(job, groups)
        for group in groups:
            for trajectory in group.trajectories:
                trajectory.weight *= shares[group.row]

    given = Given([PROMPT] * len(pairs), [COMPLETIONS[row] for row in rows], [rewards[row] for row in rows])
    with mock.patch.object(GrpoJob, "_weigh", by_probability):
        return flat(run_on(given, reference, policy, kl=kl, beta=BETA).gradient)


def gradients(kl, rewards):
    """The trainer's expected one, and the exact one of beta * KL - reward."""
    reference = enumerable.model()
    policy = nearby(reference, 0.1)
    logps, ref_logps = map(enumerable.log_probabilities, (policy, reference))
    loss = (logps.exp() * (BETA * (logps - ref_logps) - torch.tensor(rewards))).sum()
    exact = flat(gradient_of(loss, policy))
    return expected_gradient(kl, policy, reference, rewards), exact


def test_the_completions_are_all_there_are():
    assert enumerable.log_probabilities(enumerable.model()).exp().sum().item() == pytest.approx(1)


@pytest.mark.parametrize("rewards", [TASK_REWARDS, [0.0] * len(COMPLETIONS)], ids=["task", "only the KL"])
def test_k1_in_the_reward_has_the_exact_gradient(rewards):
    ours, exact = gradients("k1-reward", rewards)
    # A group of two halves it, and dr_grpo divides by the length limit.
    assert (ours * 2 * LENGTH - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("kl", ["k3-reward", "k3-loss", "k3-ratio-loss"])
def test_no_factor_makes_another_choices_kl_gradient_exact(kl):
    ours, exact = gradients(kl, [0.0] * len(COMPLETIONS))
    closest = ours * (ours @ exact) / (ours @ ours)
    assert (closest - exact).norm() > 0.05 * exact.norm()


def test_the_whole_trainer_ends_at_the_optimum_and_the_gauge_says_so(tmp_path):
    assert enumerable.distance_from_optimum(enumerable.model()) > 0.5
    reference = enumerable.save_reference(tmp_path / "reference")
    _, policy = enumerable.train(reference, tmp_path / "run", max_steps=150, learning_rate=7e-3)
    assert enumerable.distance_from_optimum(policy) < 0.05
    first, *_, last = logged(tmp_path / "run")
    assert last["objective_spread"] < 0.1 * first["objective_spread"]
    assert last["reward_std"] > 0.3 * first["reward_std"]
