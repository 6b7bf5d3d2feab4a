"""All the layers of a decode step in one C call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.decode_layers import LARGEST_RANK, DecoderLayer
from tetherlm.ops.native.attention import NO_WINDOW, attention_step
from tetherlm.ops.native.library import as_struct, call, panels


def decode_layers(
    hidden: Tensor,
    cosines: Tensor,
    sines: Tensor,
    layers: Sequence[DecoderLayer],
    caches: Sequence[LayerCache],
    rows: DecodeRows,
) -> Tensor:
    """See `ops.decode_layers.DecodeLayers`."""
    (batch, width), head_width, first = hidden.shape, cosines.shape[1], layers[0]
    query, key, value, attended = (
        hidden.new_empty(batch, projection.outputs // head_width, head_width)
        for projection in (first.query, first.key, first.value, first.query)
    )
    running = torch.empty(*query.shape[:2], head_width + 2, dtype=torch.float32)
    shared = attention_step(query, key, value, caches[0], attended, rows, None, running, first.options)
    structs = b"".join(map(_layer_struct, layers, caches))
    inner = max(layer.down.depth for layer in layers)
    # The ranks of the gate's and the up projection's adapters are held at once.
    depths = width, max(width, first.output.depth), inner, 2 * LARGEST_RANK
    scratch = [panels(batch, depth, hidden.dtype) for depth in depths]
    result = hidden.clone()
    call("decode_layers", result, cosines, sines, structs, shared, *scratch, len(layers), width)
    return result


def _layer_struct(layer: DecoderLayer, cache: LayerCache) -> bytes:
    *parts, rotates, options = layer
    fields = (field for part in (*parts, cache) for field in part)
    return as_struct(*fields, rotates, options.window or NO_WINDOW, float(options.scale))
