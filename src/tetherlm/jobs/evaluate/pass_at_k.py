"""pass@k, by a reward that takes only two values. The higher one passes."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from tetherlm.episodes.trajectory import Trajectory

log = logging.getLogger(__name__)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class PassAtK:
    """By the reward of this `name`, or else by the first."""

    def __init__(self, name: str | None = None) -> None:
        self._name, self._size = name, 0
        self._values: set[float] = set()
        # Which value passes is known only at the end, so groups are counted by their scores.
        self._groups: Counter[tuple[float, ...]] = Counter()

    def add(self, group: Sequence[Trajectory]) -> None:
        name = self._name or next(iter(group[0].rewards), "")
        scores = [score for one in group if (score := one.rewards.get(name)) is not None]
        if len(self._values) <= 2:
            self._values.update(scores)
            self._groups[tuple(sorted(scores))] += 1
            self._size = len(group)

    def chances(self) -> dict[str, float] | None:
        if len(self._values) > 2:
            if self._name:
                log.warning("The reward %r gave more than two values, so there is no pass@k.", self._name)
            return None
        passing = max(self._values, default=0.0)
        if len(self._values) < 2:  # All passed or all failed, which only the value itself can tell.
            if not (self._name or passing in (0, 1)):
                return None
            passing = passing if passing > 0 else math.nan
        chances = {}
        for k in sorted({self._size, *(2**power for power in range(self._size.bit_length()))}):
            if groups := {scores: count for scores, count in self._groups.items() if k <= len(scores)}:
                each = [pass_at_k(len(scores), scores.count(passing), k) for scores in groups]
                chances[str(k)] = fmean(each, groups.values())
        return chances or None
