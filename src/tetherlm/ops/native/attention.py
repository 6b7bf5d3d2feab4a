"""The C twins of the two attention operations."""

import math

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.autograd import Context
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.native.library import as_struct, library

NO_WINDOW = 2**40


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, visibility: TreeMask, options: AttentionOptions
) -> Tensor:
    """In float32, which large keys need."""

    def widened(part: Tensor) -> Tensor:
        return part.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

    sinks = None if options.sinks is None else options.sinks.float()
    inputs = map(widened, (query, key.transpose(0, 1), value.transpose(0, 1)))
    return _TreeAttention.apply(*inputs, sinks, visibility.once(_narrowed), options).to(value.dtype)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, rows: DecodeRows, options: AttentionOptions
) -> Tensor:
    query, key, value = (part.to(cache.keys.dtype).contiguous() for part in (query, key, value))
    output = value.new_empty(*query.shape[:2], value.shape[2])
    running = torch.empty(*query.shape[:2], value.shape[2] + 2, dtype=torch.float32)
    sinks = None if options.sinks is None else options.sinks.float()
    step = attention_step(query, key, value, cache, output, rows, sinks, running, options)
    library(output.dtype).decode_attention(step)
    return output


def attention_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    output: Tensor,
    rows: DecodeRows,
    sinks: Tensor | None,
    running: Tensor,
    options: AttentionOptions,
) -> bytes:
    """The C struct of this name."""
    (batch, heads, key_width), (_, key_heads, width) = query.shape, value.shape
    sizes = batch, heads, key_heads, key_width, width, *rows.members.shape
    lengths = cache.prompt_keys.shape[2], cache.keys.shape[2]
    return _struct(
        query, key, value, *cache, output, *rows, sinks, running, *sizes, *lengths, options=options
    )


def gradient_copies(key_heads: int) -> int:
    """Backward's threads each add into a key head of a copy. This many copies divide evenly among them."""
    return torch.get_num_threads() // math.gcd(torch.get_num_threads(), key_heads)


def _struct(*fields: Tensor | int | None, options: AttentionOptions) -> bytes:
    """The C struct `attention_step` or `tree`, from its fields in order. Both end in the same four."""
    window, threads = options.window or NO_WINDOW, torch.get_num_threads()
    return as_struct(*fields, window, threads, float(options.scale), float(options.cap or 0))


def _narrowed(visibility: TreeMask) -> tuple[Tensor, ...]:
    return tuple(part.int() for part in (visibility.first, visibility.end, visibility.positions))


def _sizes(query: Tensor, value: Tensor) -> tuple[int, ...]:
    (queries, heads, key_width), (key_heads, keys, width) = query.shape, value.shape
    return queries, keys, heads, key_heads, key_width, width


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: tuple[Tensor, ...],
        options: AttentionOptions,
    ) -> Tensor:
        output, logsumexp = (
            query.new_empty(*query.shape[:2], value.shape[2]),
            query.new_empty(query.shape[:2]),
        )
        tensors, for_backward = (query, key, value, sinks, output, logsumexp), (None,) * 5
        tree = _struct(*tensors, *spans, *for_backward, *_sizes(query, value), options=options)
        library(torch.float32).tree_attention(tree)
        ctx.save_for_backward(*tensors)
        ctx.notes = spans, options
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp = tensors = ctx.saved_tensors
        (spans, options), parts, grad = ctx.notes, gradient_copies(len(key)), grad.contiguous()
        for_query = torch.empty_like(query)
        for_key, for_value = (one.new_zeros(parts, *one.shape) for one in (key, value))
        for_backward = grad, for_query, for_key, for_value, parts
        tree = _struct(*tensors, *spans, *for_backward, *_sizes(query, value), options=options)
        library(torch.float32).tree_attention_backward(tree)
        for_sinks = None if sinks is None else -((sinks - logsumexp).exp() * (grad * output).sum(2)).sum(0)
        return for_query, for_key.sum(0), for_value.sum(0), for_sinks, None, None
