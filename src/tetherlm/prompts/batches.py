"""The rows that each step of a run gets."""

import math
from dataclasses import dataclass

from tetherlm.prompts.prompt_set import Prompt, PromptSet


@dataclass(frozen=True)
class Batches:
    """Batches of `size` rows, numbered over all epochs. An epoch is shuffled, and may end in a short one."""

    rows: PromptSet
    size: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    @property
    def largest(self) -> int:
        return min(self.size, len(self.rows))

    def batch(self, number: int) -> list[Prompt]:
        return self.after(self.start_of(number))

    def start_of(self, number: int) -> int:
        """How many rows come before this batch."""
        epoch, place = divmod(number, self.per_epoch)
        return epoch * len(self.rows) + place * self.size

    def after(self, drawn: int, count: int = 0) -> list[Prompt]:
        """The next `count` rows, by default a batch's, or as many as the epoch has left."""
        epoch, start = divmod(drawn, len(self.rows))
        return self.rows.batch(count or self.size, seed=self.seed, epoch=epoch, start=start)

    def epoch_after(self, number: int) -> float:
        return (number + 1) / self.per_epoch
