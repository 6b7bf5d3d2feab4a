"""Tree attention through FlexAttention: the tree's rule is its mask, and a soft cap its score function."""

from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, FlexKernelOptions, flex_attention

from tetherlm.ops.attention import FLEX_BLOCK, AttentionOptions, TreeMask, flex_padding
from tetherlm.ops.compiling import compiled
from tetherlm.ops.upload import upload

_NO_WINDOW = 2**30
# How many pairs of a key and a value a card's shared memory must hold, for each size of tile.
# PyTorch's default tiles are sized for an A100.
_PAIRS_FOR_DEFAULT_TILES, _PAIRS_FOR_32_ROWS, _PAIRS_FOR_16_ROWS = 160, 64, 33
# The reference scores a step's micro-batches first, and the policy then finds their masks here.
_CACHED_MASKS = 32


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, tree_mask: TreeMask, options: AttentionOptions
) -> Tensor:
    """The twin of `tetherlm.ops.attention.tree_attention`."""
    pairs = _pairs_that_fit(key, value)
    if pairs < _PAIRS_FOR_16_ROWS and value.shape[2] > 128:
        halves = value.chunk(2, dim=2)
        return torch.cat([tree_attention(query, key, half, tree_mask, options) for half in halves], dim=2)
    mask = tree_mask.once(block_mask, options.window or _NO_WINDOW, query.device)
    # Under autocast, rotary embeddings leave queries and keys in float32.
    heads = [_padded(part.to(value.dtype)) for part in (query, key, value)]
    # These copy nothing, yet do not count as views, each of whose sources would be compiled apart.
    heads = [torch.ops.aten._unsafe_view(part, (1, *part.shape)) for part in heads]
    tiles = "default" if pairs >= _PAIRS_FOR_DEFAULT_TILES else "32" if pairs >= _PAIRS_FOR_32_ROWS else "16"
    output, logsumexp = compiled(attend, fullgraph=True)(*heads, mask, options.scale, options.cap, tiles)
    if options.sinks is not None:
        # A sink is one more term of the softmax's sum, so it only shrinks the output.
        output = output * (logsumexp - options.sinks.float()[:, None]).sigmoid()[..., None]
    output = output.squeeze(0).transpose(0, 1).to(value.dtype).contiguous()
    # Even a slice of every row would cost the backward pass a copy.
    return output if len(output) == len(query) else output[: len(query)]


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, cap: float | None, tiles: str
) -> tuple[Tensor, Tensor]:
    """`tiles` is text, since the compiler would make a number a variable."""

    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return score if cap is None else torch.tanh(score / cap) * cap

    output, extras = flex_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        capped,
        mask,
        scale,
        enable_gqa=True,
        kernel_options=None if tiles == "default" else _small_tiles(int(tiles)),
        return_aux=AuxRequest(lse=True),
    )
    assert extras.lse is not None
    return output, extras.lse


def _small_tiles(rows: int) -> FlexKernelOptions:
    forward = {"fwd_BLOCK_M": rows, "fwd_BLOCK_N": rows, "fwd_num_stages": 2}
    backward = {"BLOCK_M1": 16, "BLOCK_N1": rows, "BLOCK_M2": rows, "BLOCK_N2": 16, "bwd_num_stages": 1}
    return cast(FlexKernelOptions, {**forward, **backward, "num_warps": 4})


def _pairs_that_fit(key: Tensor, value: Tensor) -> int:
    if not key.is_cuda:
        return _PAIRS_FOR_DEFAULT_TILES
    # The kernels round each width up to a power of two.
    width = sum(1 << (part.shape[2] - 1).bit_length() for part in (key, value))
    card = torch.cuda.get_device_properties(key.device)
    return card.shared_memory_per_block_optin // (width * value.element_size())  # type: ignore[attr-defined]


@lru_cache(_CACHED_MASKS)
@torch.inference_mode(False)  # A mask from a caller's inference mode could not serve a later backward pass.
def block_mask(tree_mask: TreeMask, window: int, device: torch.device) -> BlockMask:
    """Which blocks of keys a block of queries sees in part or whole, found without listing the pairs."""
    own_positions = _padded(tree_mask.positions[-tree_mask.queries :])
    first, end = _padded(tree_mask.first), _padded(tree_mask.end)
    expiry = _padded(tree_mask.positions + window)
    starts = torch.arange(0, len(own_positions), FLEX_BLOCK)[:, None]
    earliest, latest = own_positions.view(-1, FLEX_BLOCK).aminmax(dim=1, keepdim=True)
    some = (first < starts + FLEX_BLOCK) & (end > starts) & (earliest < expiry)
    every = (first <= starts) & (end >= starts + FLEX_BLOCK) & (latest < expiry)
    whole = every.unflatten(1, (-1, FLEX_BLOCK)).all(2)
    in_part = some.unflatten(1, (-1, FLEX_BLOCK)).any(2) & ~whole
    uploaded = partial(upload, device=device, dtype=torch.int32)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=1, descending=True, stable=True)
        return uploaded(chosen.sum(1)[None, None]), uploaded(order[None, None])

    firsts, ends, expiries, positions = map(uploaded, (first, end, expiry, own_positions))

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (firsts[column] <= row) & (row < ends[column]) & (positions[row] < expiries[column])

    # The backward pass reads the transposed lists, which `from_kv_blocks` would make on the GPU, and wait.
    lists = *listed(in_part), *listed(whole), *listed(in_part.T), *listed(whole.T)
    return BlockMask((len(own_positions), len(first)), *lists, (FLEX_BLOCK, FLEX_BLOCK), is_visible)


def _padded(values: Tensor) -> Tensor:
    """With zeros, to whole blocks along the first axis. A padding key is seen by no query."""
    if missing := flex_padding(len(values)):
        values = functional.pad(values, (0, 0) * (values.ndim - 1) + (0, missing))
    return values.contiguous()
