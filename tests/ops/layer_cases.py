"""Random layers for the fused decode step, and their comparison with the plain twin."""

import torch
from torch.utils._pytree import tree_map_only

from tests.ops import attention_cases, plain_layers
from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_layers import DecoderLayer, Projection, RmsNorm


def random_layer(dtype, sizes, ranks, variant):
    """`ranks` are those of the seven projections. A `variant` has biases, q and k norms and a window."""
    width, inner, heads, key_heads, head_width = sizes

    def noise(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)

    def norm(size):
        return RmsNorm((torch.rand(size) + 0.5).to(dtype), 0.1)

    def projection(shape, rank):
        adapter = (noise(rank, shape[1]), noise(shape[0], rank)) if rank else (None, None)
        return Projection(
            noise(*shape), noise(shape[0]) * 3 if variant else None, *adapter, *shape, rank, 0.5
        )

    queries, keys = heads * head_width, key_heads * head_width
    shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
    shapes += [(inner, width), (inner, width), (width, inner)]
    head_norms = (norm(head_width) if variant else RmsNorm() for _ in range(2))
    options = AttentionOptions(0.5 * head_width**-0.5, 3 if variant else None)
    return DecoderLayer(norm(width), *head_norms, norm(width), *map(projection, shapes, ranks), True, options)


def assert_step_as_plain(kernel, dtype, rows, sizes, ranks, device="cpu"):
    """Two layers of different kinds. `rows` is as for `attention_cases.decode_inputs`."""
    width, _, heads, key_heads, head_width = sizes
    _, cache, rows = attention_cases.decode_inputs(rows, dtype, heads, key_heads, (head_width, head_width))
    layers = [random_layer(dtype, sizes, ranks, True), random_layer(dtype, sizes, [0] * 7, False)]
    layers[1] = layers[1]._replace(rotates=bool(width % 2))
    angles = (torch.rand(len(rows.slots), head_width // 2) * 6).repeat(1, 2)
    tokens = torch.randn(len(rows.slots), width), angles.cos(), angles.sin()
    inputs = *(part.to(dtype) for part in tokens), layers, [cache, cache], rows
    ours = tree_map_only(torch.Tensor, lambda part: part.to(device, copy=True), inputs)
    plain = tree_map_only(
        torch.Tensor, lambda part: part.clone().float() if part.is_floating_point() else part, inputs
    )
    actual, expected = kernel(*ours), plain_layers.decode_layers(*plain)
    # Two layers round many times.
    for result, wanted in zip(
        [actual, *ours[4][0], *ours[4][1]], [expected, *plain[4][0], *plain[4][1]], strict=True
    ):
        tolerance = 1e-4 if dtype == torch.float32 else 0.03
        torch.testing.assert_close(result.cpu().float(), wanted, rtol=0, atol=tolerance * wanted.abs().max())
    assert torch.equal(ours[0].cpu(), inputs[0])
