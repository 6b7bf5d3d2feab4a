"""The C kernels against their plain twins. Those that fuse layers meet the stock model in tests/models."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.ops import attention_cases as cases
from tests.ops.kernels.twins import DTYPES, assert_equal_to_rounding
from tests.ops.layer_cases import assert_step_as_plain
from tetherlm.ops.attention import TreeMask
from tetherlm.ops.backend import PYTORCH
from tetherlm.ops.decode_attention import LayerCache
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.native import pointwise
from tetherlm.ops.native.backend import CPU, few_rows
from tetherlm.ops.tree import TokenTree

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler"),
    pytest.mark.parametrize("dtype", DTYPES),
]


@pytest.fixture(autouse=True, scope="module")
def several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@given(st.integers(1, 70), st.integers(1, 60), st.integers(1, 140), st.booleans())
def test_the_product_for_few_rows(dtype, rows, outputs, depth, biased):
    torch.manual_seed(depth)
    inputs = [torch.randn(shape).to(dtype) for shape in ((rows, depth), (outputs, depth), (outputs,))]
    expected = functional.linear(*(part.float() for part in inputs[: 2 + biased]))
    assert_equal_to_rounding(few_rows(*inputs[:2], inputs[2] if biased else None), expected)


@given(
    cases.branches(60),
    cases.options(6, longest_window=150),
    st.sampled_from([(8, 4), (64, 64), (20, 37)]),
    st.sampled_from([1, 2, 6]),
    st.integers(0, 40),
)
def test_tree_attention(dtype, branches, options, widths, key_heads, cached):
    tree = TokenTree.of(branches)
    whole, cached = TreeMask.of(tree), min(cached, len(tree) - 1)
    visibility = TreeMask(whole.first - cached, whole.end - cached, whole.positions, len(tree) - cached)
    torch.manual_seed(len(tree))
    shapes = [(6, visibility.queries, widths[0]), *((key_heads, len(tree), width) for width in widths)]
    inputs = [torch.randn(shape).to(dtype).transpose(0, 1) for shape in shapes]
    inputs += [] if options.sinks is None else [options.sinks.index_fill(0, torch.tensor(2), -torch.inf)]
    grad, results = torch.randn(visibility.queries, 6, widths[1]).to(dtype), []
    for backend in (CPU, PYTORCH):
        leaves = [
            part.to(part.dtype if backend is CPU else torch.float32, copy=True).requires_grad_()
            for part in inputs
        ]
        output = backend.tree_attention(*leaves[:3], visibility, options._replace(sinks=(*leaves, None)[3]))
        results.append([output, *torch.autograd.grad(output, leaves, grad.to(output.dtype))])
    for pair in zip(*results, strict=True):
        assert_equal_to_rounding(*pair)


@given(
    cases.decode_rows(220),
    cases.options(14, longest_window=300),
    st.sampled_from([(8, 4), (64, 64), (20, 37)]),
)
def test_decode_attention(dtype, shape, options, widths):
    new, cache, rows = cases.decode_inputs(shape, dtype, heads=14, widths=widths)
    plain = LayerCache(*(part.to(torch.float32, copy=True) for part in cache))
    expected = PYTORCH.decode_attention(*(part.float() for part in new), plain, rows, options)
    assert_equal_to_rounding(CPU.decode_attention(*new, cache, rows, options), expected)
    assert all(torch.equal(ours.float(), theirs) for ours, theirs in zip(cache, plain, strict=True))


@given(
    st.lists(
        st.tuples(st.integers(1, 20), st.lists(st.integers(0, 20), min_size=1, max_size=25)),
        min_size=1,
        max_size=3,
    ),
    st.tuples(
        st.integers(16, 70),
        st.integers(16, 70),
        st.sampled_from([2, 6]),
        st.sampled_from([1, 2]),
        st.sampled_from([6, 20, 64]),
    ),
    st.lists(st.sampled_from([0, 1, 8, 13, 64]), min_size=7, max_size=7),
)
def test_a_whole_decode_step(dtype, rows, sizes, ranks):
    assert_step_as_plain(CPU.decode_layers, dtype, rows, sizes, ranks)


@pytest.mark.parametrize("width", [5, 256, 6001])
def test_sampling(dtype, width):
    torch.manual_seed(width)
    raw, numbers = (torch.randn(6, width) * 3).to(dtype), torch.arange(6)
    raw[1, :-2] = -torch.inf
    rest = numbers * 7919, numbers, LogitTransform(0.5, None, 0.7)
    tokens, logps = CPU.sample(raw, *rest)
    assert torch.equal(tokens, PYTORCH.sample(raw, *rest)[0])
    torch.testing.assert_close(logps, rest[2](raw).log_softmax(1)[numbers, tokens], rtol=1e-5, atol=1e-5)
    raw[2, 0], raw[3, -1] = torch.nan, torch.inf
    assert CPU.sample(raw, *rest)[1].isfinite().tolist() == [True, True, False, False, True, True]


@pytest.mark.parametrize("width", [1, 6001])
def test_the_heads_sums_and_gradient(dtype, width):
    torch.manual_seed(width)
    raw = (torch.randn(4, width) * torch.tensor([[1], [60], [3], [0.1]]) - 5).to(dtype)
    targets, transform = torch.tensor([0, width - 1, -1, width]), LogitTransform(0.5, None, 0.7)
    expected = PYTORCH.tile_sums(raw, targets, transform)
    torch.testing.assert_close(CPU.tile_sums(raw, targets, transform), expected, rtol=1e-5, atol=1e-5)
    rest = targets, expected[0] + 0.3, torch.randn(4), transform
    assert_equal_to_rounding(CPU.tile_gradient(raw.clone(), *rest), PYTORCH.tile_gradient(raw.float(), *rest))
    raw[1, 0] = torch.nan
    assert CPU.tile_sums(raw, targets, transform)[0].isnan().tolist() == [False, True, False, False]


def plain_rotation(heads, cos, sin):
    return heads * cos[:, None] + torch.cat([-heads[..., 9:], heads[..., :9]], -1) * sin[:, None]


@pytest.mark.parametrize("rows", [1, 700])
@pytest.mark.parametrize(
    ("fused", "plain", "shapes", "trained"),
    [
        (
            lambda x, w: pointwise.rms_norm(x, w, 0.1, 1.0),
            lambda x, w: functional.rms_norm(x, [37], 1 + w, 0.1),
            [(37,), None],
            2,
        ),
        (
            lambda gate, up: pointwise.swiglu(gate * 32, up),
            lambda gate, up: functional.silu(gate * 32) * up,
            [(37,), (37,)],
            2,
        ),
        (pointwise.rotate, plain_rotation, [(3, 18), (18,), (18,)], 1),
    ],
    ids=["norm", "swiglu", "rotary"],
)
def test_fused_values_and_gradients(dtype, rows, fused, plain, shapes, trained):
    torch.manual_seed(rows)
    inputs = [torch.randn((rows, *shape) if shape else 37).to(dtype) for shape in shapes]
    grad, results = torch.randn_like(inputs[0]), []
    for function, precision in ((fused, dtype), (plain, torch.float32)):
        leaves = [
            part.to(precision, copy=True).requires_grad_(index < trained) for index, part in enumerate(inputs)
        ]
        output = function(*leaves)
        results.append([output, *torch.autograd.grad(output, leaves[:trained], grad.to(precision))])
    for pair in zip(*results, strict=True):
        assert_equal_to_rounding(*pair)
