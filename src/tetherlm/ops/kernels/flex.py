"""Tree attention through FlexAttention: the tree's rule is its mask, and a soft cap its score function."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from tetherlm.ops.attention import AttentionOptions, TreeMask

_BLOCK = 128
# The compiler treats a single block, and fewer queries than a block, as cases of their own.
_LEAST_BLOCKS = 2
_NO_WINDOW = 2**30


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, visibility: TreeMask, options: AttentionOptions
) -> Tensor:
    """The twin of `tetherlm.ops.attention.tree_attention`."""
    mask = visibility.once(block_mask, options.window or _NO_WINDOW, query.device)
    # Under autocast, rotary embeddings leave queries and keys in float32.
    heads = [_padded(part.to(value.dtype)).transpose(0, 1)[None] for part in (query, key, value)]
    with torch._dynamo.config.patch(recompile_limit=32, specialize_float=True):
        output, logsumexp = compiled(attend)(*heads, mask, options.scale, options.cap)
    if options.sinks is not None:
        # A sink is one more term of the softmax's sum, so it only shrinks the output.
        output = output * (logsumexp - options.sinks.float()[:, None]).sigmoid()[..., None]
    return output[0].transpose(0, 1)[: len(query)].to(value.dtype).contiguous()


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return score if cap is None else torch.tanh(score / cap) * cap

    output, extras = flex_attention(
        query, key, value, capped, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    assert extras.lse is not None
    return output, extras.lse


@cache
def compiled(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(function, dynamic=True, fullgraph=True)


def block_mask(visibility: TreeMask, window: int, device: torch.device) -> BlockMask:
    """Which blocks of keys a block of queries sees in part or whole, found without listing the pairs."""
    own_positions = _padded(visibility.positions[-visibility.queries :])
    first, end = _padded(visibility.first), _padded(visibility.end)
    expiry = _padded(visibility.positions + window)
    starts = torch.arange(0, len(own_positions), _BLOCK)[:, None]
    earliest, latest = own_positions.view(-1, _BLOCK).aminmax(dim=1, keepdim=True)
    some = (first < starts + _BLOCK) & (end > starts) & (earliest < expiry)
    every = (first <= starts) & (end >= starts + _BLOCK) & (latest < expiry)
    whole = every.unflatten(1, (-1, _BLOCK)).all(2)
    in_part = some.unflatten(1, (-1, _BLOCK)).any(2) & ~whole

    def uploaded(values: Tensor) -> Tensor:
        # A blocking copy would wait for all the work that is queued on the GPU.
        return values.to(torch.int32).to(device, non_blocking=True)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=1, descending=True, stable=True)
        return uploaded(chosen.sum(1)[None, None]), uploaded(order[None, None])

    firsts, ends, expiries, positions = map(uploaded, (first, end, expiry, own_positions))

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (firsts[column] <= row) & (row < ends[column]) & (positions[row] < expiries[column])

    return BlockMask.from_kv_blocks(*listed(in_part), *listed(whole), _BLOCK, is_visible)


def _padded(values: Tensor) -> Tensor:
    """With zeros, to whole blocks along the first axis. A padding key is seen by no query."""
    missing = max(_LEAST_BLOCKS * _BLOCK - len(values), -len(values) % _BLOCK)
    return functional.pad(values, (0, 0) * (values.ndim - 1) + (0, missing)).contiguous()
