"""An episode: the tokens that a model saw, and which of them were its own."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tetherlm.ops.tree import Branch, Ids


@dataclass(frozen=True)
class Episode:
    """`mask` marks the completion's tokens that the model sampled, or in supervised data is to learn.

    Only those have log-probs. The prompt is never empty, and at least one token is marked.
    """

    prompt_ids: Ids
    completion_ids: Ids
    mask: tuple[bool, ...]

    @classmethod
    def of(
        cls, prompt: Iterable[int], completion: Iterable[int], mask: Iterable[int] | None = None
    ) -> "Episode":
        """By default the whole completion is marked."""
        ids = tuple(completion)
        return cls(tuple(prompt), ids, (True,) * len(ids) if mask is None else tuple(map(bool, mask)))

    @cached_property
    def sampled_places(self) -> list[int]:
        return [place for place, sampled in enumerate(self.mask) if sampled]

    @property
    def sampled_ids(self) -> list[int]:
        return [self.completion_ids[place] for place in self.sampled_places]

    @property
    def sampled_count(self) -> int:
        return len(self.sampled_places)

    @cached_property
    def branch(self) -> Branch:
        """What scoring computes. The last sampled token, and all after it, predict nothing that counts."""
        return Branch(self.prompt_ids, self.completion_ids[: self.sampled_places[-1]])
