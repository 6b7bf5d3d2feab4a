"""An episode: the tokens that a model saw, and which of them count."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from tetherlm.errors import InputError
from tetherlm.ops.tree import Branch, Ids
from tetherlm.text import excerpt


@dataclass(frozen=True, init=False)
class Episode:
    """A prompt and its completion, as token ids. It never changes.

    Args:
        prompt_ids: The context: any sequence of at least one id.
        completion_ids: The ids that follow it.
        mask: For each of those, whether it counts: the model sampled it, or is to learn it. Only these get
            log-probs. By default all count.
        logprobs: In a sampled episode, the sampler's log-prob of each token that counts.
    """

    prompt_ids: Ids
    completion_ids: Ids
    mask: tuple[bool, ...]
    logprobs: tuple[float, ...] | None

    def __init__(
        self,
        prompt_ids: Iterable[int],
        completion_ids: Iterable[int],
        mask: Iterable[int] | None = None,
        logprobs: Iterable[float] | None = None,
    ) -> None:
        completion = token_ids(completion_ids, "An episode's completion_ids")
        marks = (True,) * len(completion) if mask is None else tuple(mask)
        if len(marks) != len(completion) or not all(mark in (0, 1) for mark in marks):
            raise InputError(
                f"An episode's mask is {excerpt(marks)}. Give a 0 or a 1 for each of the completion's "
                f"{len(completion)} tokens."
            )
        vars(self).update(
            prompt_ids=token_ids(prompt_ids, "An episode's prompt_ids"),
            completion_ids=completion,
            mask=tuple(map(bool, marks)),
            logprobs=None if logprobs is None else tuple(map(float, logprobs)),
        )

    @cached_property
    def sampled_indices(self) -> list[int]:
        return list(compress(range(len(self.mask)), self.mask))

    @property
    def sampled_ids(self) -> list[int]:
        return list(compress(self.completion_ids, self.mask))

    @property
    def sampled_count(self) -> int:
        return len(self.sampled_indices)

    @cached_property
    def branch(self) -> Branch:
        """What scoring computes. The last marked token, and all after it, predict nothing that counts."""
        return Branch(self.prompt_ids, self.completion_ids[: self.sampled_indices[-1]])


def token_ids(values: Iterable[int], subject: str) -> Ids:
    """Plain integers, from a list, an array or a tensor."""
    try:
        return tuple(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError:
        raise InputError(f"{subject} are {excerpt(values)}. Give a flat sequence of token ids.") from None
