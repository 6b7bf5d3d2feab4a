"""What a GRPO step writes in the logs, and the warnings that those numbers call for."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch

from tetherlm.episodes.groups import exchange_metrics, mean_of
from tetherlm.jobs.grpo.batch import Rollout
from tetherlm.ops.advantages import group_std
from tetherlm.training.job import Row

log = logging.getLogger(__name__)

_RECENT_STEPS = 5
_WARNINGS = {
    "no_signal_share": (
        0.9,
        "There is almost no signal: in {:.0%} of recent groups no completion scored above another. Read "
        "samples.jsonl. If all fail, try easier prompts, a reward with partial credit, or more "
        "--num-generations; if all pass, harder prompts.",
    ),
    "truncated_share": (
        0.5,
        "{:.0%} of recent completions were cut off. Unless that is meant, raise --max-completion-length, or "
        "add the reward `finished`.",
    ),
}
# Several times what rounding gives a real model in each precision.
_LARGE_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_GAP_WARNING = (
    "The sampler's log-probs differ from the trainer's by {:.2g} a token (sampler_gap), far more than "
    "rounding explains, so the samples are not the policy's own. Try --dtype float32, and report this."
)


def rollout_metrics(rollout: Rollout, beta: float) -> Row:
    played, rewards, scored, size = rollout.played, rollout.rewards, rollout.scored, len(rollout.members[0])
    tokens, totals = (
        sum(episode.sampled_count for episode in rollout.episodes),
        [one.total for one in rewards],
    )
    objectives = [
        None if total is None else total - beta * (one.k1 or 0)
        for total, one in zip(totals, scored, strict=True)
    ]
    gaps = (
        abs(ours - its)
        for sampler, trainer in zip(played, scored, strict=True)
        for ours, its in zip(trainer.logps, sampler.sampler_logps, strict=True)
    )
    names = rewards[0].by_function
    return {
        "reward": mean_of(totals),
        "reward_std": _spread(totals, size),
        **{f"rewards/{name}": mean_of(one.by_function[name] for one in rewards) for name in names},
        "kl": mean_of(one.k1 for one in scored),
        "beta": beta,
        "objective": mean_of(objectives),
        "objective_spread": _spread(objectives, size),
        "entropy": sum(one.entropy for one in scored) / tokens,
        "completion_length": tokens / len(played),
        "truncated_share": fmean(not one.finished for one in played),
        "no_signal_share": fmean(
            not any(all(rollout.weightings[index]) for index in members) for members in rollout.members
        ),
        "sampler_gap": sum(gaps) / tokens,
        **exchange_metrics(played),
    }


def sample_rows(rollout: Rollout, step: int, count: int) -> list[Row]:
    """`count` completions (all, for -1), from as many prompts as there are."""
    indices = [index for one_of_each in zip(*rollout.members, strict=True) for index in one_of_each]
    return [_sample_row(step, rollout, index) for index in sorted(indices if count < 0 else indices[:count])]


class Health:
    """Gives each warning once, when its measure stays high over the last few steps or a whole short run."""

    def __init__(self, dtype: torch.dtype, has_rewards: bool = True) -> None:
        self._warnings = _WARNINGS | {"sampler_gap": (_LARGE_GAP[dtype], _GAP_WARNING)}
        self._recent = {name: deque[float](maxlen=_RECENT_STEPS) for name in self._warnings}
        if not has_rewards:
            del self._recent["no_signal_share"]

    def observe(self, metrics: Row, last_step: bool) -> None:
        for name, recent in list(self._recent.items()):
            recent.append(metrics[name])
            limit, message = self._warnings[name]
            if (last_step or len(recent) == _RECENT_STEPS) and fmean(recent) > limit:
                log.warning(message.format(fmean(recent)))
                del self._recent[name]


def _sample_row(step: int, rollout: Rollout, index: int) -> Row:
    group = rollout.groups[index // len(rollout.members[0])]
    played, reward, scored = rollout.played[index], rollout.rewards[index], rollout.scored[index]
    row = {
        "step": step,
        "row": group.row,
        "prompt": group.prompt,
        "prompt_ids": list(played.episode.prompt_ids),
        "completion": played.text,
        "completion_ids": list(played.episode.completion_ids),
        "finished": played.finished,
        "logprob": sum(scored.logps),
        "ref_logprob": sum(scored.ref_logps) if scored.ref_logps else None,
        "reward": reward.total,
        "rewards": dict(reward.by_function),
        "advantage": scored.advantage,
    }
    if played.exchange:
        row |= {"completion_mask": list(map(int, played.episode.mask)), "messages": played.exchange.messages}
    return with_logged(row, reward.logged)


def with_logged(row: Row, logged: Mapping[str, object], reserved: Iterable[str] = ()) -> Row:
    """`row`, and what rewards logged. A name that the log has a meaning for gets a prefix."""
    taken = {*row, *reserved}
    return row | {f"logged/{name}" if name in taken else name: value for name, value in logged.items()}


def _spread(values: list[float | None], group_size: int) -> float | None:
    """The standard deviation within a group, averaged over the groups with two values or more."""
    numbers = torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
    counted = ~numbers.isnan()
    return mean_of(group_std(numbers, counted, group_size)[counted.view(-1, group_size).sum(1) > 1].tolist())
