"""Two-stage Gumbel-max sampling: one pass weighs the vocabulary's blocks, then only the winner is reread."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tetherlm.ops import sampling
from tetherlm.ops.kernels.transform import LOWEST, transform_arguments, transformed
from tetherlm.ops.logits import LogitTransform

_BLOCK = tl.constexpr(sampling.BLOCK)
_GOLDEN = tl.constexpr(sampling._GOLDEN % 2**64)
_MIX_1 = tl.constexpr(sampling._MIX_1 % 2**64)
_MIX_2 = tl.constexpr(sampling._MIX_2 % 2**64)


def sample(raw: Tensor, keys: Tensor, positions: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """The twin of `tetherlm.ops.sampling.sample`. `keys` and `positions` are on `raw`'s device."""
    raw = raw.contiguous()
    rows, vocabulary = raw.shape
    blocks, together = triton.cdiv(vocabulary, sampling.BLOCK), 16
    masses = raw.new_empty(rows, blocks, dtype=torch.float32)
    tokens, logps = raw.new_empty(rows, dtype=torch.int64), raw.new_empty(rows, dtype=torch.float32)
    arguments = transform_arguments(transform)
    with torch.cuda.device_of(raw):
        _weigh_blocks[rows, triton.cdiv(blocks, together)](
            raw, masses, vocabulary, blocks, **arguments, STEP=together
        )
        _draw[(rows,)](
            raw, masses, keys.contiguous(), positions.contiguous(), tokens, logps, vocabulary, blocks,
            **arguments, STEP=512,
        )  # fmt: skip
    return tokens, logps


@triton.jit
def _weigh_blocks(
    raw: tl.tensor, masses: tl.tensor, vocabulary: tl.tensor, blocks: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * STEP + tl.arange(0, STEP)
    columns = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    logits = _load_logits(raw + row * vocabulary, columns, vocabulary, inner, outer, CAPPED)
    top = tl.maximum(tl.max(logits, 1), LOWEST)
    mass = top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1))
    tl.store(masses + row * blocks + block, mass, mask=block < blocks)


@triton.jit(do_not_specialize=["keys", "positions"])
def _draw(
    raw: tl.tensor, masses: tl.tensor, keys: tl.tensor, positions: tl.tensor,
    tokens: tl.tensor, logps: tl.tensor, vocabulary: tl.tensor, blocks: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + row).to(tl.uint64, bitcast=True)
    origin = (tl.load(positions + row).to(tl.uint64, bitcast=True) << 32) + 1

    best = tl.full([], float("-inf"), tl.float32)
    winner = tl.full([], 0, tl.int32)
    top = tl.full([], LOWEST, tl.float32)
    total = tl.full([], 0, tl.float32)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)
        mass = tl.load(masses + row * blocks + block, mask=block < blocks, other=float("-inf"))
        noisy = mass + _gumbel(key, origin + (block + _BLOCK).to(tl.uint64))
        highest = tl.max(noisy, 0)
        winner = tl.where(highest > best, first + tl.argmax(noisy, 0), winner)
        best = tl.maximum(best, highest)
        new_top = tl.maximum(top, tl.max(mass, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(mass - new_top), 0)
        top = new_top

    places = tl.arange(0, _BLOCK)
    logits = _load_logits(raw + row * vocabulary, winner * _BLOCK + places, vocabulary, inner, outer, CAPPED)
    place = tl.argmax(logits + _gumbel(key, origin + places.to(tl.uint64)), 0)
    # NaN logits show in the log-prob, and must not also give a token that has no embedding.
    tl.store(tokens + row, tl.minimum(winner * _BLOCK + place, vocabulary - 1).to(tl.int64))
    tl.store(logps + row, tl.sum(tl.where(places == place, logits, 0.0), 0) - (top + tl.log(total)))


@triton.jit
def _load_logits(
    raw: tl.tensor, columns: tl.tensor, vocabulary: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    real = columns < vocabulary
    logits = transformed(tl.load(raw + columns, mask=real, other=0.0), inner, outer, CAPPED)
    return tl.where(real, logits, float("-inf"))


@triton.jit
def _gumbel(key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    state = key + counters * _GOLDEN
    state = (state ^ (state >> 30)) * _MIX_1
    state = (state ^ (state >> 27)) * _MIX_2
    uniform = ((state >> 41).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))
