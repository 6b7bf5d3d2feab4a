"""Adapting beta toward a KL per completion."""

import math
from typing import NamedTuple

# How much of two running means of the KL stays at each rollout. Their difference is its recent rise.
_SMOOTHING, _SLOW_SMOOTHING = 0.7, 0.97
_LEAST_RISE = 0.05
_ARRIVED = 0.75
_GAIN = 0.05
_LARGEST_ERROR = 3.0
_RANGE = 100


class AdaptiveBeta(NamedTuple):
    """`slow_kl` is kept only until the KL first nears the target. Later, looking ahead would add bias."""

    value: float
    smoothed_kl: float | None = None
    slow_kl: float | None = None

    def adapted(self, kl: float, target: float, start: float) -> "AdaptiveBeta":
        """Falls by 5% or rises by 16% at most, whatever the estimate, and stays within 100 times of `start`.

        Estimates are averaged before the error is clipped, so a negative one counts for what it is.
        """
        smoothed = _blended(self.smoothed_kl, kl, _SMOOTHING)
        error, slow = min(1.0, smoothed / target - 1), None
        if self.smoothed_kl is None or (self.slow_kl is not None and self.slow_kl < _ARRIVED * target):
            slow = _blended(self.slow_kl, kl, _SLOW_SMOOTHING)
            error = min(_LARGEST_ERROR, (2 * smoothed - slow) / target - 1)
            # While the KL is on its way up, a lower beta would only make it overshoot.
            if smoothed - slow > _LEAST_RISE * abs(slow):
                error = max(0.0, error)
        value = self.value * math.exp(_GAIN * max(-1.0, error))
        return AdaptiveBeta(max(start / _RANGE, min(start * _RANGE, value)), smoothed, slow)


def _blended(mean: float | None, new: float, kept: float) -> float:
    return new if mean is None else kept * mean + (1 - kept) * new
