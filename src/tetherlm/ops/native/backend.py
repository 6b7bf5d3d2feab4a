"""The C twins of the operations in `Backend`, and the product for few rows."""

from dataclasses import replace

import torch
from torch import Tensor

from tetherlm.ops.backend import PYTORCH
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.native.attention import decode_attention, tree_attention
from tetherlm.ops.native.library import call, library


def few_rows(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The twin of `torch.nn.functional.linear`, without a gradient, for a contiguous `weight`."""
    panel, result = library(rows.dtype).panel_width(), rows.new_empty(len(rows), len(weight))
    panels = torch.empty(-(-len(rows) // panel) * panel * rows.shape[1], dtype=torch.float32)
    call("few_rows", rows.contiguous(), weight, bias, result, panels, len(rows), *weight.shape)
    return result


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
    tile_sums=tile_sums,
    tile_gradient=tile_gradient,
)
