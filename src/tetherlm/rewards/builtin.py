"""The built-in rewards that look only at the completion."""

import math
import re

from tetherlm.errors import InputError
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog


class Regex(Reward):
    def __init__(self, pattern: str) -> None:
        super().__init__("regex", f"regex:{pattern}")
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(
                f"The reward {self.label!r} is not a regular expression: {error}. "
                "Put a backslash before a character that should match itself."
            ) from None

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        # Where the tags were kept, a pattern may be checking them.
        texts = zip(batch.completions, batch.replies(), batch.dropped_tags(), strict=True)
        return [float(bool(self._pattern.search(reply if tag else text))) for text, reply, tag in texts]

    def lost_tag(self, batch: RewardBatch) -> str | None:
        return next(filter(None, batch.dropped_tags()), None)


class Finished(Reward):
    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        return [float(finished) for finished in batch.finished]


class Length(Reward):
    def __init__(self, max_completion_length: int) -> None:
        super().__init__("length", "length")
        self._scale = math.log1p(max_completion_length)

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        return [-math.log1p(len(ids)) / self._scale for ids in batch.completion_ids]
