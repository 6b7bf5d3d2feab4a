"""The token tree: token sequences with each distinct prefix once.

The sequences are sorted and their prefixes numbered depth first. Node j is then an ancestor of node i, or i
itself, exactly when j <= i < ends[j]. So a few integer arrays describe any batch, with no padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = tuple[int, ...]
Indices = NDArray[np.int64]


class Branch(NamedTuple):
    """Tokens to compute: a prompt, and what follows it."""

    prompt: Ids
    rest: Ids = ()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.rest)


class Chain(NamedTuple):
    """Nodes `start` to `end`, with no fork between them. `parent` is the chain that it continues."""

    start: int
    end: int
    parent: int | None
    forks: bool


@dataclass(frozen=True, eq=False)
class TokenTree:
    """`paths` has, for each branch as it was given, the node of each of its tokens."""

    ids: Indices
    positions: Indices
    ends: Indices
    paths: list[Indices]

    @classmethod
    def of(cls, branches: Sequence[Branch], whole_prompts: bool = False) -> "TokenTree":
        """With `whole_prompts`, branches share their prompt if it is equal, and nothing else."""
        ids: list[int] = []
        positions: list[int] = []
        paths = [np.empty(0, np.int64)] * len(branches)
        ends = np.empty(sum(branch.length for branch in branches), np.int64)
        previous, path = Branch(()), paths[0]
        for index in depth_first_order(branches, whole_prompts):
            branch = branches[index]
            shared = shared_tokens(previous, branch, whole_prompts)
            ends[path[shared:]] = len(ids)
            new = np.arange(len(ids), len(ids) + branch.length - shared)
            paths[index] = path = np.concatenate([path[:shared], new])
            ids += (branch.prompt + branch.rest)[shared:]
            positions += range(shared, branch.length)
            previous = branch
        ends[path] = len(ids)
        return cls(np.array(ids), np.array(positions), ends[: len(ids)], paths)

    def __len__(self) -> int:
        return len(self.ids)

    def chains(self) -> list[Chain]:
        """In order, so a parent comes before its children."""
        starts = [0, *(np.flatnonzero(self.ends[1:] != self.ends[:-1]) + 1).tolist()]
        chains: list[Chain] = []
        ending_before: dict[int, int] = {}
        for start, end in zip(starts, [*starts[1:], len(self)], strict=True):
            parent = ending_before.get(int(self.positions[start]))
            ending_before[int(self.positions[end - 1]) + 1] = len(chains)
            chains.append(Chain(start, end, parent, bool(self.ends[start] > end)))
        return chains


def depth_first_order(branches: Sequence[Branch], whole_prompts: bool) -> list[int]:
    keys = [branch if whole_prompts else branch.prompt + branch.rest for branch in branches]
    return sorted(range(len(keys)), key=keys.__getitem__)


def shared_tokens(first: Branch, second: Branch, whole_prompts: bool = False) -> int:
    if first.prompt == second.prompt:
        return len(first.prompt) + (0 if whole_prompts else common_length(first.rest, second.rest))
    return 0 if whole_prompts else common_length(first.prompt + first.rest, second.prompt + second.rest)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (
        place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other
    )
    return next(differences, min(len(first), len(second)))
