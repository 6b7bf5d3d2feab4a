"""What a GRPO step writes in the logs."""

import math
from collections.abc import Iterable, Mapping

import torch

from tetherlm.episodes.trajectory import Group, Trajectory, mean_of, trajectories_of
from tetherlm.jobs.on_policy.logs import completion_metrics, logged_samples, sample_row
from tetherlm.ops.advantages import group_std
from tetherlm.training.job import Row


def rollout_metrics(groups: list[Group], beta: float, is_stale: bool = False) -> Row:
    """If the samples are stale, `kl` and `objective` are of the policy that drew them, as `reward` is.

    The current policy's k1 would be biased on them. But its spread is 0 at the optimum, whoever sampled.
    """
    trajectories = trajectories_of(groups)
    size, names = (len(groups[0].trajectories), trajectories[0].rewards) if groups else (1, {})
    rewards, current = [one.reward for one in trajectories], [one.k1 for one in trajectories]
    unbiased = [one.sampler_k1 for one in trajectories] if is_stale else current

    def objectives(k1s: list[float | None]) -> list[float | None]:
        pairs = zip(rewards, k1s, strict=True)
        return [None if reward is None else reward - beta * (k1 or 0) for reward, k1 in pairs]

    gaps = (
        abs(trainers - samplers)
        for one in trajectories
        for trainers, samplers in zip(one.logprobs, one.sampler_logprobs, strict=True)
    )
    return {
        "reward": mean_of(rewards),
        "reward_std": _spread(rewards, size),
        **{f"rewards/{name}": mean_of(one.rewards[name] for one in trajectories) for name in names},
        "kl": mean_of(unbiased),
        "beta": beta,
        "objective": mean_of(objectives(unbiased)),
        "objective_spread": _spread(objectives(current), size),
        "no_signal_share": mean_of(not group.has_signal for group in groups),
        "sampler_gap": None if is_stale else mean_of(gaps),
        **completion_metrics(groups),
    }


def sample_rows(groups: list[Group], step: int, count: int) -> list[Row]:
    return [
        with_logged(sample_row(step, group, one) | _scores_of(one), one.extras)
        for group, one in logged_samples(groups, count)
    ]


def _scores_of(trajectory: Trajectory) -> Row:
    return {
        "logprob": sum(trajectory.logprobs),
        "ref_logprob": sum(trajectory.ref_logprobs) if trajectory.ref_logprobs else None,
        "reward": trajectory.reward,
        "rewards": trajectory.rewards,
        "advantage": trajectory.advantage,
    }


def with_logged(row: Row, logged: Mapping[str, object], reserved: Iterable[str] = ()) -> Row:
    """`row`, and what rewards logged. A name that the log has a meaning for gets a prefix."""
    taken = {*row, *reserved}
    return row | {f"logged/{name}" if name in taken else name: value for name, value in logged.items()}


def _spread(values: list[float | None], group_size: int) -> float | None:
    """The standard deviation within a group, averaged over the groups with two values or more."""
    numbers = torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
    counted = ~numbers.isnan()
    return mean_of(group_std(numbers, counted, group_size)[counted.view(-1, group_size).sum(1) > 1].tolist())
