"""Measures how far a metric moved during a run, and whether that is more than its noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from tetherlm.report.formatting import number
from tetherlm.report.history import MetricPoint, RunHistory, number_at, reward_interval

_MIN_POINTS = 6
# A change must exceed this. It is more than the usual two, since the noise is estimated from few steps.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    # The most that chance would explain; None where there is too little data to say.
    margin: float | None

    @property
    def rose(self) -> bool:
        return self.margin is not None and self.after - self.before > self.margin

    @property
    def fell(self) -> bool:
        return self.margin is not None and self.before - self.after > self.margin

    def __str__(self) -> str:
        verb = "rose" if self.rose else "fell" if self.fell else "went"
        return f"{verb} from {number(self.before)} to {number(self.after)}"


def window(points: Sequence[MetricPoint]) -> int:
    """How many points at each end stand for the start and the end of a run: a tenth of them."""
    return 1 if len(points) < _MIN_POINTS else max(2, len(points) // 10)


def trend(run: RunHistory, key: str, *, after_step: float = 0) -> Change | None:
    """A metric's mean over the first tenth of the steps against the last tenth."""
    if key.startswith("reward"):
        after_step = max(after_step, run.record.get("repaired_after", 0))
    points = [point for point in run.series.get(key, ()) if point.step > after_step]
    if len(points) < 2:
        return None
    means, width = [point.mean for point in points], window(points)
    # Steps that reuse a rollout repeat its figures, so they count as one observation.
    lag = math.ceil((number_at(run.settings, "num_iterations") or 1) / points[0].values)
    margin = None
    if len(points) >= _MIN_POINTS * lag:
        # Noise from successive differences, which a slow trend hardly inflates.
        variance = fmean((a - b) ** 2 for a, b in zip(means, means[lag:], strict=False)) / 2
        margin = _STANDARD_ERRORS * math.sqrt(2 * variance * min(1, lag / width)) + 1e-9 * abs(means[0])
    return Change(fmean(means[:width]), fmean(means[-width:]), margin)


def late_mean(run: RunHistory, key: str) -> float | None:
    """A metric's mean over the last tenth of the steps."""
    points = run.series.get(key)
    return fmean(point.mean for point in points[-window(points) :]) if points else None


def held_out_change(run: RunHistory, decoding: str = "sampled") -> Change | None:
    """The first evaluation against the last. Treating them as independent overstates the noise."""
    before, after = (number_at(row, decoding, "reward") for row in (run.before, run.after))
    if before is None or after is None:
        return None
    first, last = reward_interval(run.before, decoding), reward_interval(run.after, decoding)
    margin = math.hypot(first[1] - first[0], last[1] - last[0]) / 2 if first and last else None
    return Change(before, after, margin)
