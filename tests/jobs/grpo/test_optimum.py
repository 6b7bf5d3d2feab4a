"""Against exact enumeration: the expected gradient, and where the whole trainer ends."""

from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from tests import enumerable
from tests.enumerable import BETA, COMPLETIONS, LENGTH, PROMPT
from tests.jobs.grpo.given_rollout import flat, gradient_of, nearby
from tests.models.comparing import routed
from tests.tuning import logged
from tetherlm.distributed.world import World
from tetherlm.episodes.groups import EpisodeReward, Group, PlayedEpisode
from tetherlm.jobs.grpo.batch import Rollout
from tetherlm.jobs.grpo.loss import GrpoLoss
from tetherlm.jobs.grpo.weighting import weigh
from tetherlm.memory.plan import Plan
from tetherlm.ops.episode import Episode
from tetherlm.ops.loss import Objective
from tetherlm.settings import GrpoSettings
from tetherlm.trainer.optimizer import Adam, Optimizer, Schedule
from tetherlm.training.learner import Learner

TASK_REWARDS = enumerable.reward(COMPLETIONS)


def expected_gradient(kl, policy, reference, rewards):
    """The trainer's gradient for every possible group of two, each weighted by its probability."""
    chances = enumerable.log_probabilities(policy).exp().tolist()
    pairs = [*combinations(range(len(COMPLETIONS)), 2), *((row, row) for row in range(len(COMPLETIONS)))]
    groups = [
        Group(
            0,
            "",
            tuple(PlayedEpisode(Episode.of(PROMPT, COMPLETIONS[row]), (), True, "") for row in pair),
            tuple(EpisodeReward(rewards[row], {}, {}) for row in pair),
        )
        for pair in pairs
    ]
    required = {"model": "", "prompts": "", "reward": "", "output_dir": "unused"}
    weightings = weigh(groups, GrpoSettings(num_generations=2, max_completion_length=LENGTH, **required))
    shares = [
        len(pairs) * chances[pair[0]] * chances[pair[1]] * len(set(pair)) for pair in pairs for _ in pair
    ]
    rollout = Rollout(
        groups,
        [one._replace(weight=one.weight * share) for one, share in zip(weightings, shares, strict=True)],
    )
    model, world = routed(policy), World(policy.device)
    optimizer = Optimizer(dict(policy.named_parameters()), dict(policy.named_parameters()), world, Adam(0.0))
    planner = SimpleNamespace(within=lambda _, work: work(Plan(2, 300, 300, 300, 2**20)))
    loss = GrpoLoss(rollout, Objective(kl, BETA), model, routed(reference), 1.0)
    Learner(model, optimizer, Schedule(0.0, "constant", 0, 1), planner, world).step(
        rollout.episodes, rollout.members, loss
    )
    return flat({name: weight.grad for name, weight in policy.named_parameters()})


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
