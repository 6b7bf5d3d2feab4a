"""The C twins of the operations in `Backend`, and the product for few rows."""

from dataclasses import replace

import torch
from torch import Tensor

from tetherlm.ops.backend import PYTORCH
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.native.attention import decode_attention, tree_attention
from tetherlm.ops.native.decode_layers import decode_layers
from tetherlm.ops.native.library import call, panels
from tetherlm.ops.sampling import BLOCK, sample_by_block


def few_rows(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The twin of `torch.nn.functional.linear`, without a gradient, for a contiguous `weight`."""
    result, scratch = rows.new_empty(len(rows), len(weight)), panels(len(rows), rows.shape[1], rows.dtype)
    call("few_rows", rows.contiguous(), weight, bias, result, scratch, len(rows), *weight.shape)
    return result


def sample(raw: Tensor, keys: Tensor, positions: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    if transform.cap is not None:
        return PYTORCH.sample(raw, keys, positions, transform)
    masses = torch.empty(len(raw), -(-raw.shape[1] // BLOCK), dtype=torch.float32)
    call("block_masses", raw.contiguous(), masses, *raw.shape, BLOCK, transform.scale / transform.temperature)
    return sample_by_block(raw, masses, keys, positions, transform)


def tile_sums(raw: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    if transform.cap is not None:
        return PYTORCH.tile_sums(raw, targets, transform)
    sums = torch.empty(3, len(raw), dtype=torch.float32)
    call(
        "tile_sums",
        raw.contiguous(),
        targets.contiguous(),
        sums,
        *raw.shape,
        transform.scale / transform.temperature,
    )
    return sums


def tile_gradient(
    raw: Tensor, targets: Tensor, logsumexp: Tensor, grad: Tensor, transform: LogitTransform
) -> Tensor:
    if transform.cap is not None:
        return PYTORCH.tile_gradient(raw, targets, logsumexp, grad, transform)
    raw, by_row = raw.contiguous(), (part.contiguous() for part in (targets, logsumexp, grad))
    call("tile_gradient", raw, *by_row, *raw.shape, transform.scale / transform.temperature)
    return raw


CPU = replace(
    PYTORCH,
    tree_attention=tree_attention,
    decode_attention=decode_attention,
    sample=sample,
    tile_sums=tile_sums,
    tile_gradient=tile_gradient,
    decode_layers=decode_layers,
)
