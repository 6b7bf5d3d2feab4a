"""The C twins of the operations in `Backend`, and the product for few rows."""

import struct
from dataclasses import replace

import torch
from torch import Tensor

from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.backend import PYTORCH
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.native.library import as_word, call, library

_NO_WINDOW = 2**40


def few_rows(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The twin of `torch.nn.functional.linear`, without a gradient, for a contiguous `weight`."""
    panel, result = library(rows.dtype).panel_width(), rows.new_empty(len(rows), len(weight))
    panels = torch.empty(-(-len(rows) // panel) * panel * rows.shape[1], dtype=torch.float32)
    call("few_rows", rows.contiguous(), weight, bias, result, panels, len(rows), *weight.shape)
    return result


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, rows: DecodeRows, options: AttentionOptions
) -> Tensor:
    (batch, heads, key_width), (_, key_heads, width) = query.shape, value.shape
    new = [part.to(cache.keys.dtype).contiguous() for part in (query, key, value)]
    output, running = (
        new[2].new_empty(batch, heads, width),
        torch.empty(batch, heads, width + 2, dtype=torch.float32),
    )
    sinks = None if options.sinks is None else options.sinks.float()
    # In the order of the struct `step`.
    words = (
        *(*new, *cache, output, *rows, sinks, running),
        *(batch, heads, key_heads, key_width, width, *rows.members.shape),
        *(
            cache.prompt_keys.shape[2],
            cache.keys.shape[2],
            options.window or _NO_WINDOW,
            torch.get_num_threads(),
        ),
    )
    step = struct.pack(
        f"{len(words)}q2d", *(as_word(one).value for one in words), options.scale, options.cap or 0
    )
    library(output.dtype).decode_attention(step)
    return output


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


CPU = replace(PYTORCH, decode_attention=decode_attention, tile_sums=tile_sums, tile_gradient=tile_gradient)
