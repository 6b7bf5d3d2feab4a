"""What a GRPO step writes in the logs, and the warnings that those numbers call for."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch

from tetherlm.episodes.runner import RolloutResult
from tetherlm.episodes.trajectory import Group, Trajectory, mean_of, trajectories_of, turn_metrics
from tetherlm.ops.advantages import group_std
from tetherlm.ops.episode import Episode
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


def rollout_metrics(groups: list[Group], beta: float) -> Row:
    trajectories, size = trajectories_of(groups), len(groups[0].trajectories)
    tokens, rewards = sum(one.sampled_count for one in trajectories), [one.reward for one in trajectories]
    objectives = [None if one.reward is None else one.reward - beta * (one.k1 or 0) for one in trajectories]
    gaps = (
        abs(trainers - samplers)
        for one in trajectories
        for trainers, samplers in zip(one.logprobs, one.sampler_logprobs, strict=True)
    )
    names = trajectories[0].rewards
    return {
        "reward": mean_of(rewards),
        "reward_std": _spread(rewards, size),
        **{f"rewards/{name}": mean_of(one.rewards[name] for one in trajectories) for name in names},
        "kl": mean_of(one.k1 for one in trajectories),
        "beta": beta,
        "objective": mean_of(objectives),
        "objective_spread": _spread(objectives, size),
        "completion_length": tokens / len(trajectories),
        "truncated_share": fmean(not one.finished for one in trajectories),
        "no_signal_share": fmean(not group.has_signal for group in groups),
        "sampler_gap": sum(gaps) / tokens,
        **turn_metrics(trajectories),
    }


def time_metrics(result: RolloutResult) -> Row:
    phases = {"rollout_seconds": 0.0, "reward_seconds": 0.0} | result.seconds
    return phases | {"waiting_seconds": sum(result.waited.values(), 0.0)}


def sample_rows(groups: list[Group], step: int, count: int) -> list[Row]:
    """`count` completions (all, for -1), from as many prompts as there are."""
    places = [(index, place) for place in range(len(groups[0].trajectories)) for index in range(len(groups))]
    chosen = sorted(places if count < 0 else places[:count])
    return [_sample_row(step, groups[index], groups[index].trajectories[place]) for index, place in chosen]


class MetricWarnings:
    """Gives each warning once, when its measure stays high over the last few steps or a whole short run."""

    def __init__(self, dtype: torch.dtype, has_rewards: bool = True) -> None:
        self._warnings = _WARNINGS | {"sampler_gap": (_LARGE_GAP[dtype], _GAP_WARNING)}
        self._recent = {name: deque[float](maxlen=_RECENT_STEPS) for name in self._warnings}
        if not has_rewards:
            del self._recent["no_signal_share"]

    def observe(self, metrics: Row, last_step: bool) -> None:
        for name, recent in list(self._recent.items()):
            # With broken tools, easier prompts would not help, and the tools' error has its own warning.
            is_explained = name == "no_signal_share" and metrics.get("tool_error_share") == 1
            recent.append(0 if is_explained else metrics[name])
            limit, message = self._warnings[name]
            if (last_step or len(recent) == _RECENT_STEPS) and fmean(recent) > limit:
                log.warning(message.format(fmean(recent)))
                del self._recent[name]


def _sample_row(step: int, group: Group, trajectory: Trajectory) -> Row:
    episode = trajectory.episodes[-1]
    row = {
        "step": step,
        "row": group.row,
        "prompt": group.prompt,
        "prompt_ids": list(episode.prompt_ids),
        "completion": trajectory.text,
        "completion_ids": list(episode.completion_ids),
        "finished": trajectory.finished,
        "logprob": sum(trajectory.logprobs),
        "ref_logprob": sum(trajectory.ref_logprobs) if trajectory.ref_logprobs else None,
        "reward": trajectory.reward,
        "rewards": trajectory.rewards,
        "advantage": trajectory.advantage,
    }
    if trajectory.transcript:
        row |= {"completion_mask": list(map(int, episode.mask)), "messages": trajectory.transcript.messages}
    if trajectory.transcript and trajectory.transcript.segments:
        pairs = zip(trajectory.transcript.segments, trajectory.episodes, strict=True)
        row["segments"] = [turns | _ids_of(episode) for turns, episode in pairs]
    return with_logged(row, trajectory.extras)


def _ids_of(episode: Episode) -> Row:
    ids = {"prompt_ids": list(episode.prompt_ids), "completion_ids": list(episode.completion_ids)}
    return ids | {"completion_mask": list(map(int, episode.mask))}


def with_logged(row: Row, logged: Mapping[str, object], reserved: Iterable[str] = ()) -> Row:
    """`row`, and what rewards logged. A name that the log has a meaning for gets a prefix."""
    taken = {*row, *reserved}
    return row | {f"logged/{name}" if name in taken else name: value for name, value in logged.items()}


def _spread(values: list[float | None], group_size: int) -> float | None:
    """The standard deviation within a group, averaged over the groups with two values or more."""
    numbers = torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
    counted = ~numbers.isnan()
    return mean_of(group_std(numbers, counted, group_size)[counted.view(-1, group_size).sum(1) > 1].tolist())
