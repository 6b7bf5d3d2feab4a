from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import attention_cases as cases
from tetherlm.ops.attention import BLOCK_QUERIES, TreeMask, tree_attention
from tetherlm.ops.decode_attention import LayerCache, decode_attention
from tetherlm.ops.tree import TokenTree


@given(cases.branches(4), cases.options(4), st.sampled_from([1, 3, 64]))
def test_tree_attention_equals_each_sequence_alone(branches, options, block):
    tree = TokenTree.of(branches)
    torch.manual_seed(len(tree))
    inputs = [torch.randn(len(tree), *shape, requires_grad=True) for shape in ((4, 8), (2, 8), (2, 6))]
    query, key, value = inputs
    if options.sinks is not None:
        options = options._replace(sinks=options.sinks.clone().requires_grad_())
        inputs.append(options.sinks)
    prefixes = {int(path[end]): path[: end + 1] for path in tree.paths for end in range(len(path))}
    alone = [
        cases.textbook(query[node], key[path], value[path], options)
        for node, path in sorted(prefixes.items())
    ]
    expected, grad = torch.stack(alone), torch.randn(len(tree), 4, 6)
    with mock.patch.dict(BLOCK_QUERIES, cpu=block):
        output = tree_attention(query, key, value, TreeMask.of(tree), options)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, inputs, grad) for one in (output, expected)))


@given(cases.decode_rows(9), cases.options(4))
def test_decode_attention_equals_each_sequence_alone(shape, options):
    (query, key, value), cache, rows = cases.decode_inputs(shape)
    before = LayerCache(*(part.clone() for part in cache))
    output = decode_attention(query, key, value, cache, rows, options)
    for row, (slot, place, length) in enumerate(zip(*rows[:3], strict=True)):
        room = (rows.members == row).nonzero()[0, 0]
        keys, values = (
            torch.cat([shared[room, :, :length], own[slot, :, :place], new[row, :, None]], 1).transpose(0, 1)
            for shared, own, new in zip(before[:2], before[2:], (key, value), strict=True)
        )
        torch.testing.assert_close(output[row], cases.textbook(query[row], keys, values, options))
        assert torch.equal(cache.keys[slot, :, place], key[row])
        assert torch.equal(cache.values[slot, :, place], value[row])
