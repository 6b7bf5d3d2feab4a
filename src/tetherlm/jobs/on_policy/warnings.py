"""The warnings that a step's metrics call for."""

import logging
from collections import deque
from collections.abc import Mapping
from statistics import fmean

import torch

from tetherlm.episodes.runner import EpisodeRunner
from tetherlm.episodes.trajectory import mean_of
from tetherlm.report.diagnosis import advice_on_ties
from tetherlm.training.job import Row

log = logging.getLogger(__name__)

_RECENT_STEPS = 5
_LONG_WAIT_SHARE, _LONG_WAIT_SECONDS = 0.2, 0.2
_WARNINGS = {
    "no_signal_share": (
        0.9,
        "There is almost no signal: in {:.0%} of recent groups no completion scored above another. {advice}",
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


class MetricWarnings:
    """Gives each warning once, when its measure stays high over the last few steps or a whole short run."""

    def __init__(self, dtype: torch.dtype, pass_reward: str | None = None) -> None:
        """`pass_reward` names the reward that says whether a completion passes, if there are any rewards."""
        self._pass_metric = f"rewards/{pass_reward}"
        self._pass_rates = deque[float | None](maxlen=_RECENT_STEPS)
        self._warnings = _WARNINGS | {"sampler_gap": (_LARGE_GAP[dtype], _GAP_WARNING)}
        self._recent = {name: deque[float](maxlen=_RECENT_STEPS) for name in self._warnings}
        self._told_of_waiting = False
        if pass_reward is None:
            # A student that is cut off still learns from every token.
            del self._recent["no_signal_share"], self._recent["truncated_share"]

    def observe(self, metrics: Row, last_step: bool) -> None:
        self._pass_rates.append(metrics.get(self._pass_metric))
        for name, recent in list(self._recent.items()):
            if metrics.get(name) is None:  # The job does not measure it, or every prompt was skipped.
                continue
            # With broken tools, easier prompts would not help, and the tools' error has its own warning.
            is_explained = name == "no_signal_share" and metrics.get("tool_error_share") == 1
            recent.append(0 if is_explained else metrics[name])
            limit, message = self._warnings[name]
            if (last_step or len(recent) == _RECENT_STEPS) and fmean(recent) > limit:
                log.warning(message.format(fmean(recent), advice=advice_on_ties(mean_of(self._pass_rates))))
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
