"""Attention for one new token a row, over a prompt that rows may share and a completion of its own.

The cache stores each prompt once, and has a slot for each completion. A row is one completion in this step's
batch, and each row is at its own position.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tetherlm.ops.attention import AttentionOptions


class LayerCache(NamedTuple):
    """Contiguous tensors. Places not yet written hold stale, finite values."""

    prompt_keys: Tensor  # (prompts, key heads, longest prompt, D)
    prompt_values: Tensor
    keys: Tensor  # (slots, key heads, longest completion, D)
    values: Tensor


class DecodeRows(NamedTuple):
    """int64 tensors on the device, so that a captured step can be replayed after they change.

    A row that only pads the batch has a prompt length of 0, is in no group, and has a slot to itself.
    """

    slots: Tensor  # (B,)
    places: Tensor  # (B,): the new token's index in its completion
    prompt_lengths: Tensor  # (B,)
    members: Tensor  # (prompts, group size): the rows that continue each prompt, padded with -1


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, rows: DecodeRows, options: AttentionOptions
) -> Tensor:
    """`(B, heads, Dv)` for `query (B, heads, D)`. Also stores `key` and `value`, `(B, key heads, ...)`."""
    slots, places, lengths, members = rows
    cache.keys[slots, :, places] = key
    cache.values[slots, :, places] = value
    used, written, longest = int(slots.max()) + 1, int(places.max()) + 1, int(lengths.max())
    prompts, columns = (members >= 0).nonzero(as_tuple=True)
    grouped = members[prompts, columns]
    # Large keys need q.k in full precision.
    queries = query.unflatten(1, (key.shape[1], -1)).float() * options.scale

    # Products run over the cache as it lies, since gathering the rows' parts would copy them.
    def with_prompts(by_row: Tensor, stored: Tensor) -> Tensor:
        by_prompt = by_row[members].transpose(1, 2).flatten(2, 3)
        products = (by_prompt @ stored.float()).unflatten(2, (members.shape[1], -1))
        result = products.new_zeros(*by_row.shape[:3], stored.shape[3])
        return result.index_copy_(0, grouped, products[prompts, :, columns])

    def with_completions(by_row: Tensor, stored: Tensor) -> Tensor:
        by_slot = by_row.new_zeros(used, *by_row.shape[1:]).index_copy_(0, slots, by_row)
        return (by_slot @ stored[:used].float()).index_select(0, slots)

    on_prompt = with_prompts(queries, cache.prompt_keys[:, :, :longest].mT)
    on_own = with_completions(queries, cache.keys[:, :, :written].mT)
    in_prompt, in_completion = (torch.arange(count, device=query.device) for count in (longest, written))
    ages = torch.cat([(lengths + places)[:, None] - in_prompt, places[:, None] - in_completion], 1)
    unseen = torch.cat([in_prompt >= lengths[:, None], in_completion > places[:, None]], 1)
    if options.window is not None:
        unseen |= ages >= options.window
    scores = options.capped(torch.cat([on_prompt, on_own], 3)).masked_fill_(unseen[:, None, None], -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(key.shape[1], -1, 1).expand(len(query), -1, -1, -1)
        scores = torch.cat([scores, sinks], 3)
    weights = scores.softmax(3)
    output = with_prompts(weights[..., :longest], cache.prompt_values[:, :, :longest])
    output += with_completions(weights[..., longest : longest + written], cache.values[:, :, :written])
    return output.flatten(1, 2).to(value.dtype)
