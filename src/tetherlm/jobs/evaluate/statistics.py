"""An evaluation's statistics, in memory that does not grow with the prompts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tetherlm.episodes.trajectory import Group, Trajectory, mean_of, turn_metrics

_EXAMPLES = 8


@dataclass
class Mean:
    """By Welford's method. None is left out."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float | None) -> None:
        if value is not None:
            surprise = value - (self.value or 0.0)
            self.count, self.total = self.count + 1, self.total + value
            self.squares += surprise * (value - self.total / self.count)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None

    def interval(self) -> list[float] | None:
        """Student's, at 95%."""
        if self.count < 2:
            return None
        half = t_quantile(self.count - 1) * math.sqrt(self.squares / (self.count - 1) / self.count)
        return [self.total / self.count - half, self.total / self.count + half]


def t_quantile(degrees: int) -> float:
    """At 0.975, within 0.1%: from a table, then by its expansion in 1 / degrees."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    terms = 1.959964, 2.372272, 2.822499, 2.555851, 1.589534
    return sum(term / degrees**power for power, term in enumerate(terms))


class Statistics:
    """A prompt's completions are not independent, so each prompt counts once, by its mean."""

    def __init__(self) -> None:
        self.prompts = 0
        self.examples: list[dict[str, Any]] = []
        self._reward = Mean()
        self._rewards: dict[str, Mean] = defaultdict(Mean)
        self._others: dict[str, Mean] = defaultdict(Mean)
        self._within_0_and_1 = True

    def add(self, groups: list[Group]) -> None:
        for group in groups:
            trajectories, first = group.trajectories, group.trajectories[0]
            self.prompts += 1
            self._reward.add(mean_of(one.reward for one in trajectories))
            for name in first.rewards:
                self._rewards[name].add(mean_of(one.rewards[name] for one in trajectories))
            self._others["completion_length"].add(mean_of(one.sampled_count for one in trajectories))
            self._others["truncated_share"].add(mean_of(not one.finished for one in trajectories))
            self._others["unscored_share"].add(mean_of(one.reward is None for one in trajectories))
            self._add_turns(trajectories)
            self._within_0_and_1 &= all(one.reward in (0, 1, None) for one in trajectories)
            if len(self.examples) < _EXAMPLES:
                example = {"row": group.row, "prompt": group.prompt, "completion": first.text}
                turns: dict[str, object] = {"messages": first.transcript.messages} if first.transcript else {}
                if first.transcript and first.transcript.segments:
                    turns["segments"] = first.transcript.segments
                self.examples.append({**example, "reward": first.reward, **turns})

    def summary(self) -> dict[str, Any]:
        interval = self._reward.interval()
        if interval and self._within_0_and_1:
            interval = [max(0.0, interval[0]), min(1.0, interval[1])]
        rewards = {name: mean.value for name, mean in self._rewards.items()}
        others = {name: mean.value for name, mean in self._others.items()}
        return {"reward": self._reward.value, "interval": interval, "rewards": rewards, **others}

    def _add_turns(self, trajectories: Sequence[Trajectory]) -> None:
        metrics = turn_metrics(trajectories)
        for name in filter(metrics.__contains__, ("turns", "tool_calls", "segments", "forked_share")):
            self._others[name].add(metrics[name])
        # Each call counts once here, not each prompt.
        for transcript in filter(None, (one.transcript for one in trajectories)):
            errors = self._others["tool_error_share"]
            for call in range(0 if transcript.segments else transcript.tool_calls):
                errors.add(call < transcript.tool_errors)
