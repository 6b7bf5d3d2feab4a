"""All the layers of a decode step, in nine launches each, with or without LoRA.

Those are two norms that also add the residual, one for q, k and v, one to rotate, two to attend, one for the
gate and the up projection with their activation, and the two remaining products.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.decode_layers import DecoderLayer, Projection, RmsNorm
from tetherlm.ops.kernels.decode_attention import decode_attention

# By bytes an element: a program's rows, its outputs, and the features that it reads at a time.
_TILINGS = {2: (64, 64, 64), 4: (16, 32, 32)}


def decode_layers(
    hidden: Tensor,
    cosines: Tensor,
    sines: Tensor,
    layers: Sequence[DecoderLayer],
    caches: Sequence[LayerCache],
    rows: DecodeRows,
) -> Tensor:
    """See `ops.decode_layers.DecodeLayers`."""
    (batch, width), update = cosines.shape, torch.zeros_like(hidden)
    with torch.cuda.device_of(hidden):
        for layer, cache in zip(layers, caches, strict=True):
            hidden, normed = _add_and_normalize(hidden, update, layer.attention_norm)
            projected = _project(normed, layer.query, layer.key, layer.value)
            query, key, value = (part.view(batch, -1, width) for part in projected)
            _position_heads[batch, query.shape[1] + key.shape[1]](
                query, key, layer.query_norm, layer.key_norm, cosines, sines,
                query.shape[1], key.shape[1], width, triton.next_power_of_2(width // 2), layer.rotates,
                num_warps=1,
            )  # fmt: skip
            attended = decode_attention(query, key, value, cache, rows, layer.options)
            update = _linear(attended.flatten(1), layer.output)
            hidden, normed = _add_and_normalize(hidden, update, layer.mlp_norm)
            update = _linear(_project(normed, layer.gate, up=layer.up)[0], layer.down)
    return hidden + update


def _add_and_normalize(hidden: Tensor, update: Tensor, norm: RmsNorm) -> tuple[Tensor, Tensor]:
    total, normed, width = torch.empty_like(hidden), torch.empty_like(hidden), hidden.shape[1]
    _add_norm[(len(hidden),)](hidden, update, norm, total, normed, width, triton.next_power_of_2(width))
    return total, normed


def _linear(inputs: Tensor, layer: Projection) -> Tensor:
    """With nothing to fuse, cuBLAS has the better kernel."""
    return _project(inputs, layer)[0] if layer.rank else functional.linear(inputs, layer.weight, layer.bias)


def _project(inputs: Tensor, *layers: Projection, up: Projection | None = None) -> tuple[Tensor, ...]:
    """Each layer's output. With `up`, that is silu(layer(inputs)) * up(inputs)."""
    results = tuple(inputs.new_empty(len(inputs), layer.outputs) for layer in layers)
    rows, columns, step = _TILINGS[inputs.element_size()]
    # Blocks are powers of two wide, and a matrix product needs 16.
    rank = triton.next_power_of_2(max(16, *(layer.rank for layer in (*layers, up) if layer)))
    widest = max(layer.outputs for layer in layers)
    _projections[triton.cdiv(len(inputs), rows), triton.cdiv(widest, columns), len(layers)](
        inputs, layers, up, results, len(inputs), inputs.shape[1], rank, up is not None,
        rows, columns, step, num_stages=3,
    )  # fmt: skip
    return results


@triton.jit
def _add_norm(
    hidden: tl.tensor, update: tl.tensor, norm: RmsNorm, total: tl.tensor, normed: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    at, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    sums = (_widened(hidden + at, inside) + _widened(update + at, inside)).to(hidden.dtype.element_ty)
    tl.store(total + at, sums, mask=inside)
    values = sums.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + norm.epsilon)
    tl.store(normed + at, values * _widened(norm.weight + columns, inside), mask=inside)


@triton.jit
def _position_heads(
    query: tl.tensor, key: tl.tensor, query_norm: RmsNorm, key_norm: RmsNorm, cosines: tl.tensor,
    sines: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    ROTATES: tl.constexpr,
) -> None:  # fmt: skip
    """Normalizes and rotates one head of the queries or the keys, in place."""
    row, head = tl.program_id(0), tl.program_id(1)
    angles = cosines + row * WIDTH, sines + row * WIDTH
    if head < HEADS:
        _position(query + (row * HEADS + head) * WIDTH, query_norm, angles, WIDTH, HALF, ROTATES)
    else:
        _position(key + (row * KEY_HEADS + head - HEADS) * WIDTH, key_norm, angles, WIDTH, HALF, ROTATES)


@triton.jit
def _position(
    head: tl.tensor, norm: RmsNorm, angles: tl.tuple,
    WIDTH: tl.constexpr, HALF: tl.constexpr, ROTATES: tl.constexpr,
) -> None:  # fmt: skip
    low = tl.arange(0, HALF)
    high, inside = low + WIDTH // 2, low < WIDTH // 2
    first, second = _widened(head + low, inside), _widened(head + high, inside)
    if norm.weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 0) / WIDTH + norm.epsilon)
        first *= scale * _widened(norm.weight + low, inside)
        second *= scale * _widened(norm.weight + high, inside)
    if ROTATES:
        cosine, sine = _widened(angles[0] + low, inside), _widened(angles[1] + low, inside)
        first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.debug_barrier()  # Several threads may hold one element, and all must have read it.
    tl.store(head + low, first, mask=inside)
    tl.store(head + high, second, mask=inside)


@triton.jit(do_not_specialize=["count"])
def _projections(
    inputs: tl.tensor, layers: tl.tuple, up: Projection, results: tl.tuple,
    count: tl.tensor, DEPTH: tl.constexpr, RANK: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # Triton 3.6 can neither count nor compare a tuple that holds None, as `layers` and `up` do.
    for index in tl.static_range(len(results)):
        if (tl.program_id(2) == index) & (tl.program_id(1) * COLUMNS < layers[index].outputs):
            sums, low_rank = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, RANK], tl.float32)
            up_sums, up_low_rank = sums, low_rank
            for start in range(0, DEPTH, STEP):
                features = start + tl.arange(0, STEP)
                block = _block(inputs, rows, count, features, DEPTH)
                sums, low_rank = _multiply(block, layers[index], columns, features, sums, low_rank, DEPTH)
                if GATED:
                    up_sums, up_low_rank = _multiply(
                        block, up, columns, features, up_sums, up_low_rank, DEPTH
                    )
            sums = _finish(layers[index], columns, sums, low_rank)
            if GATED:
                sums *= tl.sigmoid(sums) * _finish(up, columns, up_sums, up_low_rank)
            inside = (rows < count)[:, None] & (columns < layers[index].outputs)
            tl.store(results[index] + rows[:, None] * layers[index].outputs + columns, sums, mask=inside)


@triton.jit
def _multiply(
    block: tl.tensor, layer: Projection, columns: tl.tensor, features: tl.tensor,
    sums: tl.tensor, low_rank: tl.tensor, DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds these features' products. Each program repeats an adapter's first product, to save a launch."""
    weights = _block(layer.weight, columns, layer.outputs, features, DEPTH)
    sums = tl.dot(block, tl.trans(weights), sums, input_precision="ieee")
    if layer.lora_a is not None:
        adapter = _block(layer.lora_a, tl.arange(0, low_rank.shape[1]), layer.rank, features, DEPTH)
        low_rank = tl.dot(block, tl.trans(adapter), low_rank, input_precision="ieee")
    return sums, low_rank


@triton.jit
def _finish(layer: Projection, columns: tl.tensor, sums: tl.tensor, low_rank: tl.tensor) -> tl.tensor:
    if layer.bias is not None:
        sums += _widened(layer.bias + columns, columns < layer.outputs)
    if layer.lora_b is not None:
        adapter = _block(layer.lora_b, columns, layer.outputs, tl.arange(0, low_rank.shape[1]), layer.rank)
        sums += layer.scaling * tl.dot(low_rank.to(adapter.dtype), tl.trans(adapter), input_precision="ieee")
    return sums


@triton.jit
def _block(
    matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """These rows and columns of a contiguous matrix, with 0 outside it."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], mask=inside, other=0.0)


@triton.jit
def _widened(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
