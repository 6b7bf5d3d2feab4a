"""The operations that have both a plain PyTorch form and a faster twin."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tetherlm.ops import attention, decode_attention, logits, sampling
from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.decode_layers import DecodeLayers
from tetherlm.ops.logits import LogitTransform


@dataclass(frozen=True)
class Backend:
    tree_attention: Callable[[Tensor, Tensor, Tensor, TreeMask, AttentionOptions], Tensor]
    decode_attention: Callable[[Tensor, Tensor, Tensor, LayerCache, DecodeRows, AttentionOptions], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, LogitTransform], tuple[Tensor, Tensor]]
    tile_sums: Callable[[Tensor, Tensor, LogitTransform], Tensor]
    tile_gradient: Callable[[Tensor, Tensor, Tensor, Tensor, LogitTransform], Tensor]
    # Its plain twin is the model's own forward.
    decode_layers: DecodeLayers | None = None


PYTORCH = Backend(
    attention.tree_attention,
    decode_attention.decode_attention,
    sampling.sample,
    logits.tile_sums,
    logits.tile_gradient,
)
