"""A Llama-like model's layers as plain tensors, for the kernels that run a whole decode step.

Each layer computes this, for one new token a row:

    query, key, value = projections of attention_norm(hidden)
    query, key = each head normalized if the layer has such norms, and rotated if it rotates
    hidden += output(decode_attention(query, key, value))
    hidden += down(silu(gate(normed)) * up(normed)), where normed = mlp_norm(hidden)

The tensors are the model's own contiguous weights, not copies, so the kernels see each optimizer step.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_attention import DecodeRows, LayerCache

# A GPU kernel holds an adapter's whole rank in shared memory.
LARGEST_RANK = 64


class Projection(NamedTuple):
    """inputs @ weight.T + bias + scaling * inputs @ lora_a.T @ lora_b.T. Without LoRA, `rank` is 0."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None
    outputs: int
    depth: int
    rank: int
    scaling: float


class RmsNorm(NamedTuple):
    """One with no `weight` is absent, and changes nothing."""

    weight: Tensor | None = None
    epsilon: float = 0.0


class DecoderLayer(NamedTuple):
    attention_norm: RmsNorm
    query_norm: RmsNorm
    key_norm: RmsNorm
    mlp_norm: RmsNorm
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    gate: Projection
    up: Projection
    down: Projection
    rotates: bool
    options: AttentionOptions


# From `hidden (B, H)` and the rotation's cosines and sines `(B, D)`, to the last layer's output `(B, H)`.
# It stores the new keys and values in each layer's cache.
DecodeLayers = Callable[
    [Tensor, Tensor, Tensor, Sequence[DecoderLayer], Sequence[LayerCache], DecodeRows], Tensor
]
