"""What a GRPO step writes in the logs, and the warnings that those numbers call for."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch

from tetherlm.episodes.runner import EpisodeRunner, RolloutResult
from tetherlm.episodes.trajectory import Group, Trajectory, mean_of, trajectories_of, turn_metrics
from tetherlm.ops.advantages import group_std
from tetherlm.ops.episode import Episode
from tetherlm.training.job import Row

log = logging.getLogger(__name__)

_RECENT_STEPS = 5
_LONG_WAIT_SHARE, _LONG_WAIT_SECONDS = 0.2, 0.2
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
        "completion_length": mean_of(one.sampled_count for one in trajectories),
        "truncated_share": mean_of(not one.finished for one in trajectories),
        "no_signal_share": mean_of(not group.has_signal for group in groups),
        "sampler_gap": None if is_stale else mean_of(gaps),
        **turn_metrics(trajectories),
    }


def time_metrics(result: RolloutResult) -> Row:
    phases = {"rollout_seconds": 0.0, "reward_seconds": 0.0} | result.seconds
    return phases | {"waiting_seconds": sum(result.waited.values(), 0.0)}


def sample_rows(groups: list[Group], step: int, count: int) -> list[Row]:
    """`count` completions (all, for -1), from as many prompts as there are."""
    size = len(groups[0].trajectories) if groups else 0
    places = [(index, place) for place in range(size) for index in range(len(groups))]
    chosen = sorted(places if count < 0 else places[:count])
    return [_sample_row(step, groups[index], groups[index].trajectories[place]) for index, place in chosen]


class MetricWarnings:
    """Gives each warning once, when its measure stays high over the last few steps or a whole short run."""

    def __init__(self, dtype: torch.dtype, has_rewards: bool = True) -> None:
        self._warnings = _WARNINGS | {"sampler_gap": (_LARGE_GAP[dtype], _GAP_WARNING)}
        self._recent = {name: deque[float](maxlen=_RECENT_STEPS) for name in self._warnings}
        self._told_of_waiting = False
        if not has_rewards:
            del self._recent["no_signal_share"]

    def observe(self, metrics: Row, last_step: bool) -> None:
        for name, recent in list(self._recent.items()):
            if metrics[name] is None:  # Every prompt of the step was skipped.
                continue
            # With broken tools, easier prompts would not help, and the tools' error has its own warning.
            is_explained = name == "no_signal_share" and metrics.get("tool_error_share") == 1
            recent.append(0 if is_explained else metrics[name])
            limit, message = self._warnings[name]
            if (last_step or len(recent) == _RECENT_STEPS) and fmean(recent) > limit:
                log.warning(message.format(fmean(recent)))
                del self._recent[name]

    def observe_waiting(
        self, waited: Mapping[str, float], step_seconds: float, runner: EpisodeRunner
    ) -> None:
        """Says once what the model mostly waited for, and what would help."""
        idle = sum(waited.values())
        if self._told_of_waiting or idle < max(_LONG_WAIT_SHARE * step_seconds, _LONG_WAIT_SECONDS):
            return
        cause = max(waited, key=waited.__getitem__)
        if advice := _advice_on_waiting(cause, runner):
            self._told_of_waiting = True
            log.info(
                "The model was idle for %.0f%% of a step, waiting for %s. %s",
                100 * idle / step_seconds,
                cause,
                advice,
            )


def _advice_on_waiting(cause: str, runner: EpisodeRunner) -> str | None:
    options = runner.task.options
    if cause == "rewards":
        if runner.task.rewards.are_built_in:  # They compute on this machine, so overlap would gain nothing.
            return None
        return (
            "A higher --reward-concurrency calls plain reward functions side by side, and a higher "
            "--max-staleness trains while rewards run."
        )
    draws = runner.seeding.draws | {"rewards": False}
    if cause == "resets" and any(draws.values()):
        return (
            "They take turns, because the environment or a tool draws from the global random generators. "
            "Draw from random.Random(seed), with the seed that reset() is given."
        )
    if options.max_concurrent_episodes:
        return "A higher --max-concurrent-episodes lets more of them overlap."
    return "They all overlap already. A higher --prompts-per-step gives the model more to do meanwhile."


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
