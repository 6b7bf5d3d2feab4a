"""What a GRPO step writes in the logs, and the warnings that those numbers call for."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch

from tetherlm.episodes.groups import Sample, SampledGroup, samples_of
from tetherlm.ops.advantages import group_std

log = logging.getLogger(__name__)

_RECENT_STEPS = 5
_WARNINGS = {
    "no_signal_share": (
        0.9,
        "There is almost no signal: in %.0f%% of recent groups no completion scored above another. Read "
        "samples.jsonl. If all fail, try easier prompts, a reward with partial credit, or more "
        "--num-generations; if all pass, harder prompts.",
    ),
    "truncated_share": (
        0.5,
        "%.0f%% of recent completions were cut off. Unless that is meant, raise --max-completion-length, or "
        "add the reward `finished`.",
    ),
}


def mean_of(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def rollout_metrics(groups: list[SampledGroup], beta: float) -> dict[str, Any]:
    samples, size = samples_of(groups), len(groups[0].samples)
    tokens = sum(len(sample.ids) for sample in samples)
    kls = [_k1(sample) for sample in samples]
    objectives = [
        None if one.reward is None else one.reward - beta * (kl or 0)
        for one, kl in zip(samples, kls, strict=True)
    ]
    gaps = (
        abs(ours - its) for one in samples for ours, its in zip(one.logps, one.sampler_logps, strict=True)
    )
    return {
        "reward": mean_of(sample.reward for sample in samples),
        "reward_std": _spread([sample.reward for sample in samples], size),
        **{f"rewards/{name}": mean_of(one.rewards[name] for one in samples) for name in samples[0].rewards},
        "kl": mean_of(kls),
        "beta": beta,
        "objective": mean_of(objectives),
        "objective_spread": _spread(objectives, size),
        "entropy": sum(sample.entropy for sample in samples) / tokens,
        "completion_length": tokens / len(samples),
        "truncated_share": fmean(not sample.finished for sample in samples),
        "no_signal_share": fmean(
            not any(one.centred_reward and one.weight for one in g.samples) for g in groups
        ),
        "sampler_gap": sum(gaps) / tokens,
    }


def sample_rows(groups: list[SampledGroup], step: int, count: int) -> list[dict[str, Any]]:
    """`count` completions (all, for -1), from as many prompts as there are."""
    size = len(groups[0].samples)
    places = [(row, index) for index in range(size) for row in range(len(groups))]
    kept = sorted(places if count < 0 else places[:count])
    return [_sample_row(step, groups[row], groups[row].samples[index]) for row, index in kept]


class Health:
    """Gives each warning once, when its measure stays high over the last few steps or a whole short run."""

    def __init__(self) -> None:
        self._recent = {name: deque[float](maxlen=_RECENT_STEPS) for name in _WARNINGS}

    def observe(self, metrics: dict[str, Any], last_step: bool) -> None:
        for name, recent in list(self._recent.items()):
            recent.append(metrics[name])
            limit, message = _WARNINGS[name]
            if (last_step or len(recent) == _RECENT_STEPS) and fmean(recent) > limit:
                log.warning(message, 100 * fmean(recent))
                del self._recent[name]


def _sample_row(step: int, group: SampledGroup, sample: Sample) -> dict[str, Any]:
    row = {
        "step": step,
        "row": group.row,
        "prompt": group.prompt,
        "prompt_ids": group.prompt_ids,
        "completion": sample.text,
        "completion_ids": sample.ids,
        "finished": sample.finished,
        "logprob": sum(sample.logps),
        "ref_logprob": sum(sample.ref_logps) if sample.ref_logps else None,
        "reward": sample.reward,
        "rewards": sample.rewards,
        "advantage": sample.advantage,
    }
    return with_logged(row, sample.extras)


def with_logged(row: dict[str, Any], logged: dict[str, Any], reserved: Iterable[str] = ()) -> dict[str, Any]:
    """`row`, and what rewards logged. A name that the log has a meaning for gets a prefix."""
    taken = {*row, *reserved}
    return row | {f"logged/{name}" if name in taken else name: value for name, value in logged.items()}


def _k1(sample: Sample) -> float | None:
    return sum(sample.logps) - sum(sample.ref_logps) if sample.ref_logps else None


def _spread(values: list[float | None], group_size: int) -> float | None:
    """The standard deviation within a group, averaged over the groups with two values or more."""
    numbers = torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
    counted = ~numbers.isnan()
    return mean_of(group_std(numbers, counted, group_size)[counted.view(-1, group_size).sum(1) > 1].tolist())
