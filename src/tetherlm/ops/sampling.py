"""Sampling whose random numbers depend only on a row's key and position, never on its batch.

A token is drawn by the Gumbel-max trick in two stages: a block of the vocabulary, then a token inside it.
That is exact, needs a few hundred random numbers instead of one for each word, and unlike a search of the
cumulative sum it is not thrown onto a neighbouring token by rounding.
"""

import hashlib

import torch
from torch import Tensor
from torch.nn import functional

from tetherlm.ops.logits import LogitTransform

BLOCK = 256

# SplitMix64's constants, as signed 64-bit integers.
_GOLDEN, _MIX_1, _MIX_2 = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def sample_key(*identity: int | str) -> int:
    """A signed 64-bit key for whatever names a sample, such as seed, step, row and its place in the group."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def shifted_key(key: int, offset: int) -> int:
    """The key that draws at each position plus `offset` what `key` draws at that position."""
    return (key - (offset << 32) * _GOLDEN + 2**63) % 2**64 - 2**63


def gumbel_noise(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """`(B, count)`: outputs `position * 2**32 + 1` onward of the SplitMix64 stream that each key seeds."""
    counters = (positions[:, None] << 32) + torch.arange(1, count + 1, device=keys.device)
    state = keys[:, None] + counters * _GOLDEN
    state = (state ^ _shift_right(state, 30)) * _MIX_1
    state = (state ^ _shift_right(state, 27)) * _MIX_2
    # With 23 bits the midpoints are exact in float32, so neither logarithm meets 0.
    uniform = (_shift_right(state, 41).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def sample(raw: Tensor, keys: Tensor, positions: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """Tokens `(B,)` from softmax(transform(raw)), and their float32 log-probs.

    `raw` is `(B, V)` and may hold -inf, and `keys` and `positions` are int64 `(B,)`.
    """
    logits = functional.pad(transform(raw), (0, -raw.shape[1] % BLOCK), value=-torch.inf)
    return sample_by_block(raw, logits.view(len(raw), -1, BLOCK).logsumexp(2), keys, positions, transform)


def sample_by_block(
    raw: Tensor, masses: Tensor, keys: Tensor, positions: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """`sample`, given the logsumexp of each block's logits."""
    noise, last = gumbel_noise(keys, positions, BLOCK + masses.shape[1]), raw.shape[1] - 1
    block = (masses + noise[:, BLOCK:]).argmax(1, keepdim=True)
    tokens = block * BLOCK + torch.arange(BLOCK, device=raw.device)
    logits = transform(raw.gather(1, tokens.clamp(max=last))).masked_fill_(tokens > last, -torch.inf)
    chosen = (logits + noise[:, :BLOCK]).argmax(1, keepdim=True)
    return tokens.gather(1, chosen)[:, 0], logits.gather(1, chosen)[:, 0] - masses.logsumexp(1)


def keep_likeliest(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """`logits` with -inf outside the `top_k` (0 keeps all), then outside the least set that holds `top_p`."""
    ranked, order = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    if top_p < 1:
        shares = ranked.softmax(1)
        ranked = ranked.masked_fill(shares.cumsum(1) - shares >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(1, order, ranked)


def _shift_right(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & ((1 << (64 - bits)) - 1)
