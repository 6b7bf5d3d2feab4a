"""Decode attention in two launches, whose grids depend on shapes alone so that a CUDA graph can hold them.

The first attends to the cache in parts, all at once: each split of a prompt's keys for all the rows that
share it, and each split of a row's own keys. The second merges a row's parts with its new token, and
stores that token. So no program reads a place in the cache that another of its launch writes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.kernels.transform import LOWEST, transform_arguments, transformed
from tetherlm.ops.logits import LogitTransform

# By bytes an element, then by padded head width: a program's queries, the keys that it reads at a time, its
# warps and its stages. All must fit the 99 KiB of shared memory of sm_86.
_TILINGS = {
    2: {64: (64, 64, 4, 2), 128: (64, 32, 4, 2), 256: (32, 32, 4, 2), 512: (16, 16, 8, 1)},
    4: {64: (32, 16, 4, 2), 128: (16, 16, 4, 2), 256: (16, 16, 8, 1), 512: (16, 16, 8, 1)},
}
# A completion's keys serve only one row's heads, so its tile is the least that a matrix product takes.
_OWN_ROWS = tl.constexpr(16)
# Keys are split until there are about two programs for each multiprocessor of a large GPU.
_ENOUGH_PROGRAMS, _FEWEST_KEYS, _MOST_SPLITS = 256, 128, 32
# Longer than any sequence, and still safe to add to a position in 32 bits.
_NO_WINDOW = 2**30


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, rows: DecodeRows, options: AttentionOptions
) -> Tensor:
    """The twin of `tetherlm.ops.decode_attention.decode_attention`."""
    if not all(part.is_contiguous() for part in (*cache, *rows)):
        raise ValueError("The decode kernel needs a contiguous cache and contiguous rows.")
    (batch, heads, key_width), value_width = query.shape, value.shape[2]
    prompts, key_heads, longest, _ = cache.prompt_keys.shape
    group_size, capacity, sharing = rows.members.shape[1], cache.keys.shape[2], heads // key_heads
    # Blocks are powers of two wide, and a matrix product needs 16.
    padded = max(16, triton.next_power_of_2(max(key_width, value_width)))
    if max(64, padded) not in _TILINGS[query.element_size()]:
        raise ValueError(f"The decode kernel takes heads up to 512 wide, not {max(key_width, value_width)}.")
    tile, step, warps, stages = _TILINGS[query.element_size()][max(64, padded)]
    layer = {
        # Scores come out in base 2, for exp2.
        **transform_arguments(LogitTransform(options.scale, options.cap, math.log(2))),
        **{"HEADS": heads, "SHARING": sharing, "KEY": key_width, "VALUE": value_width, "PADDED": padded},
    }

    prompt_tiles = prompts * key_heads * triton.cdiv(group_size * sharing, tile)
    own_tiles = batch * key_heads * triton.cdiv(sharing, _OWN_ROWS.value)
    prompt_splits, own_splits = _splits(prompt_tiles, longest), _splits(own_tiles, capacity)
    prompt_programs, splits = prompt_tiles * prompt_splits, prompt_splits + own_splits
    means = query.new_empty(batch, heads, splits, value_width, dtype=torch.float32)
    masses = query.new_empty(batch, heads, splits, dtype=torch.float32)
    output, queries = value.new_empty(batch, heads, value_width), _strided(query)
    with torch.cuda.device_of(query):
        _attend_in_parts[(prompt_programs + own_tiles * own_splits,)](
            *queries, *cache, *rows, means, masses, group_size, longest, capacity,
            prompt_programs, prompt_splits, own_splits, min(options.window or _NO_WINDOW, _NO_WINDOW),
            **layer, ROWS=tile, STEP=step, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        _merge_and_store[batch, heads](
            *queries, *_strided(key), *_strided(value), cache.keys, cache.values,
            rows.slots, rows.places, rows.prompt_lengths, options.sinks, means, masses, output,
            capacity, prompt_splits, splits, **layer, STEP=8, num_warps=1,
        )  # fmt: skip
    return output


def _splits(tiles: int, keys: int) -> int:
    return min(triton.cdiv(_ENOUGH_PROGRAMS, tiles), triton.cdiv(keys, _FEWEST_KEYS), _MOST_SPLITS)


def _strided(heads: Tensor) -> tuple[Tensor, int, int]:
    """`(rows, heads, D)` as a kernel takes it: the tensor, its row stride and its head stride."""
    # Triton compiles anew when a stride stops dividing by 16, as rows * D would for other widths.
    if heads.stride(2) != 1 or heads.shape[2] % 16:
        heads = heads.contiguous()
    return heads, heads.stride(0), heads.stride(1)


@triton.jit(
    do_not_specialize=[
        *DecodeRows._fields,
        *("group_size", "longest", "capacity", "window"),
        *("prompt_programs", "prompt_splits", "own_splits"),
    ]
)
def _attend_in_parts(
    query: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    prompt_keys: tl.tensor, prompt_values: tl.tensor, keys: tl.tensor, values: tl.tensor,
    slots: tl.tensor, places: tl.tensor, prompt_lengths: tl.tensor, members: tl.tensor,
    means: tl.tensor, masses: tl.tensor, group_size: tl.tensor, longest: tl.tensor, capacity: tl.tensor,
    prompt_programs: tl.tensor, prompt_splits: tl.tensor, own_splits: tl.tensor,
    window: tl.tensor, inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    splits = prompt_splits + own_splits
    # The branches name their blocks apart, since Triton wants one name to have one shape in both.
    if program < prompt_programs:
        prompt, key_head, split, tile = _place(
            program, HEADS // SHARING, prompt_splits, (group_size * SHARING + ROWS - 1) // ROWS
        )
        pairs = tile * ROWS + tl.arange(0, ROWS)  # Of a row that shares the prompt, and one of its heads.
        rows = tl.load(
            members + prompt * group_size + pairs // SHARING, mask=pairs // SHARING < group_size, other=-1
        )
        real = rows >= 0
        heads = key_head * SHARING + pairs % SHARING
        lengths = tl.load(prompt_lengths + rows, mask=real, other=0).to(tl.int32)
        oldest = lengths + tl.load(places + rows, mask=real, other=0).to(tl.int32) + 1 - window
        # A tile with no rows reads no keys.
        end = tl.minimum(tl.max(lengths, 0), longest)
        first = tl.maximum(tl.min(tl.where(real, oldest, end), 0), 0)
        first, end = _share(first, end, split, prompt_splits, STEP)
        offset = (prompt * (HEADS // SHARING) + key_head) * longest
        _attend(
            query + rows * query_stride + heads * query_head_stride, real, oldest,
            prompt_keys + offset * KEY, prompt_values + offset * VALUE, first, end,
            means, masses, (rows * HEADS + heads) * splits + split,
            inner, outer, CAPPED, KEY, VALUE, PADDED, ROWS, STEP,
        )  # fmt: skip
    else:
        row, key_head, split, tile = _place(
            program - prompt_programs, HEADS // SHARING, own_splits, (SHARING + _OWN_ROWS - 1) // _OWN_ROWS
        )
        sharers = tile * _OWN_ROWS + tl.arange(0, _OWN_ROWS)
        own_heads = key_head * SHARING + sharers
        written = tl.load(places + row).to(tl.int32)
        end = tl.minimum(written, capacity)
        first, end = _share(tl.maximum(written + 1 - window, 0), end, split, own_splits, STEP)
        offset = (tl.load(slots + row) * (HEADS // SHARING) + key_head) * capacity
        _attend(
            query + row * query_stride + own_heads * query_head_stride, sharers < SHARING,
            tl.full([_OWN_ROWS], 0, tl.int32), keys + offset * KEY, values + offset * VALUE, first, end,
            means, masses, (row * HEADS + own_heads) * splits + prompt_splits + split,
            inner, outer, CAPPED, KEY, VALUE, PADDED, _OWN_ROWS, STEP,
        )  # fmt: skip


@triton.jit
def _place(
    program: tl.tensor, key_heads: tl.constexpr, splits: tl.tensor, tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's prompt or row, key head, split and tile. Neighbours differ in tile, and so share keys."""
    head = program // tiles // splits
    owner, key_head = (head // key_heads).to(tl.int64), (head % key_heads).to(tl.int64)
    return owner, key_head, program // tiles % splits, program % tiles


@triton.jit
def _share(
    first: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One split's range of the keys from `first` to `end`, in whole steps. It may be empty."""
    size = (tl.maximum(end - first, 0) + splits * STEP - 1) // (splits * STEP) * STEP
    return first + split * size, tl.minimum(first + (split + 1) * size, end)


@triton.jit
def _load_rows(starts: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """`(rows, PADDED)` from a pointer to each row. Padding, and rows that are not `real`, read as 0."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + columns, mask=real[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def _attend(
    query_starts: tl.tensor, real: tl.tensor, oldest: tl.tensor, key: tl.tensor, value: tl.tensor,
    first: tl.tensor, end: tl.tensor, means: tl.tensor, masses: tl.tensor, parts: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each real query's attention over a range of keys, and the log2 of that range's weight.

    A query sees no key before its `oldest`.
    """
    queries = _load_rows(query_starts, real, KEY, PADDED)
    top = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    weighted = tl.full([ROWS, PADDED], 0, tl.float32)
    for start in range(first, end, STEP):
        places = start + tl.arange(0, STEP)
        keys = _load_rows(key + places * KEY, places < end, KEY, PADDED)
        values = _load_rows(value + places * VALUE, places < end, VALUE, PADDED)
        scores = transformed(tl.dot(queries, tl.trans(keys), input_precision="ieee"), inner, outer, CAPPED)
        seen = (places < end)[None, :] & (places[None, :] >= oldest[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * shrink[:, None], input_precision="ieee"
        )
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    # An empty range gives a mean of 0, whose mass of LOWEST counts for nothing.
    total = tl.where(total == 0, 1.0, total)
    columns = tl.arange(0, PADDED)[None, :]
    stored = real[:, None] & (columns < VALUE)
    tl.store(means + parts[:, None] * VALUE + columns, weighted / total[:, None], mask=stored)
    tl.store(masses + parts, top + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["slots", "places", "prompt_lengths", "capacity", "prompt_splits", "splits"])
def _merge_and_store(
    query: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    key: tl.tensor, key_stride: tl.tensor, key_head_stride: tl.tensor,
    value: tl.tensor, value_stride: tl.tensor, value_head_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, places: tl.tensor, prompt_lengths: tl.tensor,
    sinks: tl.tensor, means: tl.tensor, masses: tl.tensor, output: tl.tensor,
    capacity: tl.tensor, prompt_splits: tl.tensor, splits: tl.tensor,
    inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    key_head = head // SHARING
    columns = tl.arange(0, PADDED)
    in_key, in_value = columns < KEY, columns < VALUE
    slot, place = tl.load(slots + row), tl.load(places + row)
    asked = tl.load(query + row * query_stride + head * query_head_stride + columns, mask=in_key, other=0.0)
    new_key = tl.load(key + row * key_stride + key_head * key_head_stride + columns, mask=in_key, other=0.0)
    value += row * value_stride + key_head * value_head_stride
    new_value = tl.load(value + columns, mask=in_value, other=0.0)

    top = transformed(tl.sum(asked.to(tl.float32) * new_key.to(tl.float32), 0), inner, outer, CAPPED)
    total = tl.full([], 1, tl.float32)
    weighted = new_value.to(tl.float32)
    # Nothing wrote the prompt's parts of a row that only pads the batch.
    written_from = tl.where(tl.load(prompt_lengths + row) > 0, 0, prompt_splits)
    for first in range(written_from, splits, STEP):
        split = first + tl.arange(0, STEP)
        parts = (row * HEADS + head) * splits + split
        mass = tl.load(masses + parts, mask=split < splits, other=LOWEST)
        mean = _load_rows(means + parts * VALUE, split < splits, VALUE, PADDED)
        new_top = tl.maximum(top, tl.max(mass, 0))
        weights, shrink = tl.exp2(mass - new_top), tl.exp2(top - new_top)
        weighted = weighted * shrink + tl.sum(weights[:, None] * mean, 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * 1.4426950408889634 - top)  # log2(e)
    merged = (weighted / total).to(output.dtype.element_ty)
    tl.store(output + (row * HEADS + head) * VALUE + columns, merged, mask=in_value)

    stored = (slot * (HEADS // SHARING) + key_head) * capacity + place
    stores = (head % SHARING == 0) & (place < capacity)
    tl.store(keys + stored * KEY + columns, new_key, mask=in_key & stores)
    tl.store(values + stored * VALUE + columns, new_value, mask=in_value & stores)
