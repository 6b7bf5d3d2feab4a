"""Adapting beta toward a KL per completion."""

import math
from typing import NamedTuple

_SMOOTHING = 0.7
_GAIN = 0.05
_RANGE = 100


class Beta(NamedTuple):
    value: float
    smoothed_kl: float | None = None

    def adapted(self, kl: float, target: float, start: float) -> "Beta":
        """Moves by 5% at most, whatever the estimate, and stays within 100 times of `start`.

        Estimates are averaged before the error is clipped, so a negative one counts for what it is.
        """
        smoothed = kl if self.smoothed_kl is None else _SMOOTHING * self.smoothed_kl + (1 - _SMOOTHING) * kl
        value = self.value * math.exp(_GAIN * max(-1.0, min(1.0, smoothed / target - 1)))
        return Beta(max(start / _RANGE, min(start * _RANGE, value)), smoothed)
