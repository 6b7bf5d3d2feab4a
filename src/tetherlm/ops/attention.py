"""Attention over a token tree, a block of queries at a time, each against only the keys that it can see."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tetherlm.ops.autograd import Context
from tetherlm.ops.tree import TokenTree
from tetherlm.ops.upload import upload

T = TypeVar("T")

# Larger blocks compute more scores that are then masked. A GPU needs them to stay busy.
BLOCK_QUERIES = {"cpu": 64, "cuda": 512}
FLEX_BLOCK = 128


class AttentionOptions(NamedTuple):
    """Scores are cap * tanh(scale * q.k / cap). A `window` counts the query's own position.

    `sinks` is one more score for each head, of a key whose value is 0.
    """

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else torch.tanh(scores / self.cap) * self.cap


@dataclass(frozen=True, eq=False)
class TreeMask:
    """Query i sees key j when `first[j] <= i < end[j]`. The queries belong to the last keys, in order.

    The tensors are on the CPU, with one entry a key. Earlier keys, if there are any, come from a cache.
    """

    first: Tensor
    end: Tensor
    positions: Tensor
    queries: int
    _derived: dict[Hashable, object] = field(default_factory=dict)

    @classmethod
    def of(cls, tree: TokenTree) -> "TreeMask":
        return cls(torch.arange(len(tree)), torch.tensor(tree.ends), torch.tensor(tree.positions), len(tree))

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeMask) and self._content == other._content

    @cached_property
    def _content(self) -> tuple[bytes, int]:
        return torch.cat([self.first, self.end, self.positions]).numpy().tobytes(), self.queries

    def once(self, derive: Callable[..., T], *arguments: Hashable) -> T:
        """`derive(self, *arguments)`, which all the layers of a pass then share."""
        if (derive, arguments) not in self._derived:
            self._derived[derive, arguments] = derive(self, *arguments)
        return cast(T, self._derived[derive, arguments])


def flex_padding(tokens: int) -> int:
    """The tokens to add for whole blocks of FlexAttention, and two at least: one would be compiled apart."""
    return max(2 * FLEX_BLOCK - tokens, -tokens % FLEX_BLOCK)


class _Block(NamedTuple):
    """Keys that all its queries see come first. `mask (queries, 1, rest)` is added to the others' scores."""

    queries: slice
    keys: Tensor
    mask: Tensor


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, tree_mask: TreeMask, options: AttentionOptions
) -> Tensor:
    """`(N, heads, Dv)`, for `query (N, heads, D)`, `key (K, key heads, D)` and `value (K, key heads, Dv)`."""
    blocks = tree_mask.once(_blocks, options.window, query.device)
    return _BlockAttention.apply(query, key, value, options.sinks, blocks, options)


def _blocks(tree_mask: TreeMask, window: int | None, device: torch.device) -> list[_Block]:
    blocks, size = [], BLOCK_QUERIES[device.type]
    own_positions = tree_mask.positions[-tree_mask.queries :]
    for start in range(0, tree_mask.queries, size):
        queries = torch.arange(start, min(start + size, tree_mask.queries))[:, None]
        keys = ((tree_mask.first <= queries[-1]) & (tree_mask.end > start)).nonzero()[:, 0]
        seen = (tree_mask.first[keys] <= queries) & (queries < tree_mask.end[keys])
        if window is not None:
            seen &= own_positions[queries] - tree_mask.positions[keys] < window
        by_all = seen.all(0)
        by_some = seen.any(0) & ~by_all
        mask = torch.where(seen[:, None, by_some], 0.0, -torch.inf)
        order = torch.cat([keys[by_all], keys[by_some]])
        blocks.append(_Block(slice(start, start + size), upload(order, device), upload(mask, device)))
    return blocks


def _by_key_head(heads: Tensor, key_heads: int) -> Tensor:
    """`(key heads, N, sharing, D)` in float32, which large keys need. A block of it is one matrix a head."""
    grouped = heads.unflatten(1, (key_heads, -1)).transpose(0, 1)
    return grouped.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _by_token(grouped: Tensor, dtype: torch.dtype) -> Tensor:
    return grouped.transpose(0, 1).to(dtype, copy=True, memory_format=torch.contiguous_format).flatten(1, 2)


def _weights(
    queries: Tensor, keys: Tensor, block: _Block, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """The softmax `(key heads, queries * sharing, keys)`, and the scores. A sink takes a last column."""
    scores = options.capped(torch.bmm(queries.flatten(1, 2), keys.mT))
    scores.unflatten(1, queries.shape[1:3])[..., keys.shape[1] - block.mask.shape[2] :] += block.mask
    if options.sinks is None:
        return scores.softmax(2), scores
    sinks = options.sinks.float().view(len(keys), -1, 1).repeat(1, queries.shape[1], 1)
    return torch.cat([scores, sinks], 2).softmax(2), scores


class _BlockAttention(torch.autograd.Function):
    """Backward computes each block's weights again, so no score and no gathered key is kept."""

    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: list[_Block],
        options: AttentionOptions,
    ) -> Tensor:
        queries, keys, values = map(partial(_by_key_head, key_heads=key.shape[1]), (query, key, value))
        queries, keys, values = queries.mul_(options.scale), keys[:, :, 0], values[:, :, 0]
        output = value.new_empty(len(query), len(keys), queries.shape[2], value.shape[2])
        for block in blocks:
            weights, _ = _weights(queries[:, block.queries], keys.index_select(1, block.keys), block, options)
            mean = torch.bmm(weights[..., : len(block.keys)], values.index_select(1, block.keys))
            output[block.queries] = mean.unflatten(1, (-1, queries.shape[2])).transpose(0, 1)
        ctx.save_for_backward(queries, keys, values)
        ctx.notes = blocks, options, (query.dtype, key.dtype, value.dtype)
        return output.flatten(1, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys, values), (blocks, options, dtypes) = ctx.saved_tensors, ctx.notes
        grads = _by_key_head(grad, len(keys))
        for_queries, for_keys, for_values = torch.empty_like(queries), *map(torch.zeros_like, (keys, values))
        for_sinks = None if options.sinks is None else torch.zeros_like(options.sinks, dtype=torch.float32)
        for block in blocks:
            own, seen_keys = queries[:, block.queries], keys.index_select(1, block.keys)
            own_grads, count = grads[:, block.queries].flatten(1, 2), len(block.keys)
            weights, scores = _weights(own, seen_keys, block, options)
            for_values.index_add_(1, block.keys, torch.bmm(weights[..., :count].mT, own_grads))
            for_weights = torch.bmm(own_grads, values.index_select(1, block.keys).mT)
            if for_sinks is not None:
                for_weights = torch.nn.functional.pad(for_weights, (0, 1))
            for_scores = torch._softmax_backward_data(for_weights, weights, 2, torch.float32)
            if for_sinks is not None:
                for_sinks += for_scores[..., -1].unflatten(1, own.shape[1:3]).sum(1).flatten()
                for_scores = for_scores[..., :count]
            if options.cap is not None:
                for_scores *= (1 - (scores / options.cap).square()).clamp(min=0)
            for_queries[:, block.queries] = torch.bmm(for_scores, seen_keys).view(own.shape)
            for_keys.index_add_(1, block.keys, torch.bmm(for_scores.mT, own.flatten(1, 2)))
        grouped = for_queries.mul_(options.scale), for_keys[:, :, None], for_values[:, :, None]
        return *map(_by_token, grouped, dtypes), for_sinks, None, None
