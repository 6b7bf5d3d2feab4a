"""FlexAttention against the block twin. On a CPU it has no compiled backward, so its eager form stands in."""

from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask

from tests.ops import attention_cases as cases
from tests.ops.kernels.twins import DEVICE, assert_equal_to_rounding, flex_on_any_device
from tetherlm.ops.attention import AttentionOptions, TreeMask, tree_attention
from tetherlm.ops.kernels import flex
from tetherlm.ops.tree import Branch, TokenTree

TREE = TokenTree.of([Branch((0,) * 150, (token,) * length) for token, length in ((1, 140), (2, 3))])


def with_cached_keys(tree, cached):
    """The same tree, whose first nodes have keys but no queries."""
    whole = TreeMask.of(tree)
    first, end = ((part - cached).clamp(min=0) for part in (whole.first, whole.end))
    return TreeMask(first, end, whole.positions, len(tree) - cached)


@settings(max_examples=25)
@given(cases.branches(200), st.sampled_from([1, 50, 300, 2**30]), st.floats(0, 0.9))
def test_the_listed_blocks_hold_exactly_the_trees_rule(branches, window, cached_share):
    tree = TokenTree.of(branches)
    cached = int(cached_share * len(tree))
    mask = flex.block_mask(with_cached_keys(tree, cached), window, torch.device("cpu"))
    nodes, ends, positions = torch.arange(len(tree)), torch.tensor(tree.ends), torch.tensor(tree.positions)
    expected = (nodes <= nodes[:, None]) & (nodes[:, None] < ends) & (positions[:, None] - positions < window)

    def spread(counts, indices):
        chosen = torch.arange(indices.shape[3]) < counts[0, 0, :, None]
        blocks = torch.zeros_like(chosen).scatter_(1, indices[0, 0].long(), chosen)
        return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)

    by_rule = create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, "cpu")[0, 0]
    seen = spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    seen |= spread(mask.kv_num_blocks, mask.kv_indices) & by_rule
    assert torch.equal(seen[: len(tree) - cached, : len(tree)], expected[cached:])
    assert not seen[:, len(tree) :].any()
    # The backward pass goes by keys.
    assert torch.equal(
        spread(mask.q_num_blocks, mask.q_indices).T, spread(mask.kv_num_blocks, mask.kv_indices)
    )
    assert torch.equal(
        spread(mask.full_q_num_blocks, mask.full_q_indices).T,
        spread(mask.full_kv_num_blocks, mask.full_kv_indices),
    )


@pytest.mark.parametrize(
    ("options", "cached"),
    [(AttentionOptions(0.3), 0), (AttentionOptions(0.3, 40, 1.5, torch.tensor([0.0, 3.0])), 100)],
)
def test_values_and_gradients_equal_the_block_twin(options, cached):
    torch.manual_seed(0)
    inputs = [
        torch.randn(len(TREE) - cached, 2, 16),
        torch.randn(len(TREE), 1, 16),
        torch.randn(len(TREE), 1, 32),
    ]
    grad = torch.randn(len(TREE) - cached, 2, 32)

    def results(attend, device):
        leaves = [
            part.to(device, copy=True).requires_grad_()
            for part in (*inputs, options.sinks)
            if part is not None
        ]
        own = options._replace(sinks=leaves[3]) if leaves[3:] else options
        output = attend(*leaves[:3], with_cached_keys(TREE, cached), own)
        return output, *torch.autograd.grad(output, leaves, grad.to(device))

    with flex_on_any_device():
        ours = results(flex.tree_attention, DEVICE)
    for pair in zip(ours, results(tree_attention, "cpu"), strict=True):
        assert_equal_to_rounding(*pair)


def test_new_lengths_trace_nothing_new(monkeypatch):
    graphs = []
    tracing = partial(torch.compile, backend=lambda graph, _, **__: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", tracing)
    monkeypatch.setattr(flex, "compiled", cache(flex.compiled.__wrapped__))
    for length in (3, 300, 700):
        tree = TokenTree.of([Branch((0,) * length)])
        inputs = [torch.randn(length, heads, 16) for heads in (6, 3, 3)]
        arguments = *inputs, TreeMask.of(tree), AttentionOptions(0.3, cap=2.0)
        assert_equal_to_rounding(flex.tree_attention(*arguments), tree_attention(*arguments))
    assert len(graphs) == 1
