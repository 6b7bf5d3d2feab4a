"""Log-probs through the output layer, a tile of the vocabulary at a time: never tokens x vocabulary."""

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tetherlm.ops.autograd import Context, gradient_buffer
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.linear import add_product, linear
from tetherlm.ops.logits import LogitTransform

# Narrower tiles waste the matrix product; multiples of this keep it aligned.
TILE_COLUMNS = 128


def head_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    tile: int,
    backend: Backend = PYTORCH,
    keeps_logits: bool = False,
) -> tuple[Tensor, Tensor]:
    """Float32 `(N,)` log-probs of `targets`, and entropies, which carry no gradient.

    `hidden` is `(N, H)` and `weight` `(V, H)`. About `tile` logits exist at once, and backward computes
    them again, unless it `keeps_logits`.
    """
    return _TiledHead.apply(
        hidden, weight, bias, targets, transform, tile, backend, keeps_logits and torch.is_grad_enabled()
    )


def logprobs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The plain twin of `head_logprobs`, for float32 logits `(N, V)`."""
    every = logits.log_softmax(-1)
    return every.gather(1, targets[:, None])[:, 0], torch.special.entr(every.detach().exp()).sum(-1)


def tile_columns(rows: int, tile: int, end: int, start: int = 0) -> list[slice]:
    """Divides the vocabulary from `start` to `end`, so that each part has about `tile` logits."""
    width = max(1, tile // rows // TILE_COLUMNS) * TILE_COLUMNS
    return [slice(first, min(first + width, end)) for first in range(start, end, width)]


def head_gradients(
    ctx: Context,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    buffer: Tensor | None,
    tiles: Iterable[tuple[slice, Tensor]],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """For `hidden`, `weight` and `bias`, from the gradients for `tiles` of the output layer's product.

    The weight's is added to its `buffer`, if it has one.
    """
    for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    for_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] and buffer is None else None
    for_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
    for columns, for_raw in tiles:
        _add_unrounded(for_hidden, for_raw, weight[columns])
        if buffer is not None:
            add_product(buffer[columns], for_raw.T, hidden)
        if for_weight is not None:
            for_weight[columns] = linear(for_raw.T, hidden.T)
        if for_bias is not None:
            for_bias[columns] = for_raw.sum(0)
    return for_hidden.to(hidden.dtype), for_weight, for_bias


def _tiles(hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: int) -> Iterator[tuple[slice, Tensor]]:
    for columns in tile_columns(len(hidden), tile, len(weight)):
        yield columns, linear(hidden, weight[columns], None if bias is None else bias[columns])


def _add_unrounded(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds their product in float32. The tiles' products mostly cancel, so rounding each would bias it."""
    if left.is_cuda and left.dtype != torch.float32:
        total += torch.mm(left, right, out_dtype=torch.float32)
    else:
        add_product(total, left.float(), right.float())


class _TiledHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        tile: int,
        backend: Backend,
        keeps_logits: bool,
    ) -> tuple[Tensor, Tensor]:
        kept = deque(_tiles(hidden, weight, bias, tile)) if keeps_logits else None
        tiles = kept or _tiles(hidden, weight, bias, tile)
        sums = [backend.tile_sums(raw, targets - columns.start, transform) for columns, raw in tiles]
        masses, means, picked = torch.stack(sums, 1)
        logsumexp = masses.logsumexp(0)
        entropy = (masses.softmax(0) * (logsumexp - means)).sum(0)
        ctx.save_for_backward(hidden, weight, bias, targets, logsumexp)
        ctx.notes = transform, tile, backend, kept, gradient_buffer(weight)
        ctx.mark_non_differentiable(entropy)
        return picked.sum(0) - logsumexp, entropy

    @staticmethod
    def backward(ctx: Context, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, logsumexp = ctx.saved_tensors
        transform, tile, backend, kept, buffer = ctx.notes
        # Each kept tile is let go as it is used.
        tiles = (kept.popleft() for _ in range(len(kept))) if kept else _tiles(hidden, weight, bias, tile)
        for_tiles = (
            (columns, backend.tile_gradient(raw, targets - columns.start, logsumexp, grad, transform))
            for columns, raw in tiles
        )
        return *head_gradients(ctx, hidden, weight, bias, buffer, for_tiles), None, None, None, None, None
