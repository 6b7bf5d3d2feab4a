"""Log-probs through the output layer, a tile of the vocabulary at a time: never tokens x vocabulary."""

from collections import deque
from collections.abc import Callable, Iterator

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


def exact_kl(
    policy_logits: Callable[[slice], Tensor], ref_logits: Callable[[slice], Tensor], tokens: int, rows: int
) -> Tensor:
    """`(tokens,)`: KL(policy || reference) over the whole vocabulary, asking for `rows` tokens at a time."""
    sums = []
    for start in range(0, tokens, rows):
        span = slice(start, start + rows)
        policy, reference = policy_logits(span).log_softmax(-1), ref_logits(span).log_softmax(-1)
        reference = reference[:, : policy.shape[1]]  # Its table may be padded further.
        shares = policy.exp()
        sums.append(policy.sub_(reference).mul_(shares).masked_fill_(shares == 0, 0).sum(-1))
    return torch.cat(sums).clamp(min=0)


def _tiles(hidden: Tensor, weight: Tensor, bias: Tensor | None, tile: int) -> Iterator[tuple[slice, Tensor]]:
    width = max(1, tile // len(hidden) // TILE_COLUMNS) * TILE_COLUMNS
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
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
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and buffer is None else None
        for_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        # Each kept tile is let go as it is used.
        tiles = (kept.popleft() for _ in range(len(kept))) if kept else _tiles(hidden, weight, bias, tile)
        for columns, raw in tiles:
            for_raw = backend.tile_gradient(raw, targets - columns.start, logsumexp, grad, transform)
            _add_unrounded(for_hidden, for_raw, weight[columns])
            if buffer is not None:
                add_product(buffer[columns], for_raw.T, hidden)
            if for_weight is not None:
                for_weight[columns] = linear(for_raw.T, hidden.T)
            if for_bias is not None:
                for_bias[columns] = for_raw.sum(0)
        return for_hidden.to(hidden.dtype), for_weight, for_bias, None, None, None, None, None
