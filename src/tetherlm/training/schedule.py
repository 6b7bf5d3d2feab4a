"""How many steps a job takes, and the learning rate of each."""

import math
from typing import Literal, NamedTuple

from tetherlm.settings import RunOptions


class Schedule(NamedTuple):
    peak: float
    kind: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(
        cls, settings: RunOptions, epochs: float, batches_per_epoch: int, steps_per_batch: int = 1
    ) -> "Schedule":
        assert settings.learning_rate is not None
        total = settings.max_steps or steps_per_batch * max(
            1, math.ceil(round(epochs * batches_per_epoch, 6))
        )
        warmup = settings.warmup_steps or math.ceil(round(settings.warmup_ratio * total, 6))
        return cls(settings.learning_rate, settings.lr_scheduler_type, warmup, total)

    def rate(self, done: int) -> float:
        """For the step after `done` steps, as transformers' schedules of these names give it."""
        if done < self.warmup_steps:
            return self.peak * done / self.warmup_steps
        share = (done - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
        return self.peak * factors[self.kind]
