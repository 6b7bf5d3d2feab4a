import pytest
import torch
from hypothesis import given, settings

from tests.ops import attention_cases as cases
from tests.ops.attention_cases import decode_inputs
from tests.ops.kernels.twins import DEVICE, DTYPES, assert_equal_to_rounding, on_device
from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_attention import DecodeRows, LayerCache, decode_attention

PLAIN = AttentionOptions(0.3)
ONE_HEAD = {"heads": 1, "key_heads": 1, "widths": (16, 16)}


def compare(kernels, inputs, options=PLAIN):
    new, cache, rows = inputs
    ours, plain = LayerCache(*on_device(*cache)), LayerCache(*(part.float() for part in cache))
    expected = decode_attention(*(part.float() for part in new), plain, rows, options)
    own = options if options.sinks is None else options._replace(sinks=options.sinks.to(DEVICE))
    output = kernels.decode_attention(*on_device(*new), ours, DecodeRows(*on_device(*rows)), own)
    assert output.dtype == new[0].dtype
    assert_equal_to_rounding(output, expected)
    for actual, wanted in zip(ours, plain, strict=True):
        assert torch.equal(actual.cpu().float(), wanted)


@settings(max_examples=6)
@given(cases.decode_rows(40), cases.options(2, longest_window=30))
def test_output_and_cache_equal_the_plain_twin(kernels, shape, options):
    compare(kernels, decode_inputs(shape, heads=2, key_heads=1), options)


@pytest.mark.parametrize("window", [None, 1, 100, 140, 141, 142, 300])
def test_split_keys_merge_under_any_window(kernels, window):
    inputs = decode_inputs([(300, [140, 0])], torch.bfloat16, **ONE_HEAD)
    inputs[1].prompt_values[0, :, 299] = 50  # So that bfloat16 cannot hide one key too many or too few.
    inputs[1].values[:, :, 0] = -50
    compare(kernels, inputs, AttentionOptions(0.05, window))


def test_more_splits_than_one_step_of_the_merge(kernels):
    compare(kernels, decode_inputs([(1100, [130])], **ONE_HEAD))


def test_grouped_heads_with_sinks(kernels):
    options = AttentionOptions(0.3, sinks=torch.linspace(-1, 3, 6))
    compare(kernels, decode_inputs([(9, [3, 1]), (4, [0])], heads=6), options)


def test_more_heads_on_one_key_than_a_tile_holds(kernels):
    compare(kernels, decode_inputs([(5, [3, 2])], heads=18, key_heads=1))


def test_a_large_room_of_which_few_are_left_and_a_row_that_only_pads(kernels):
    new, cache, rows = decode_inputs([(9, [2, 0, 1])], heads=3, key_heads=1)
    members = torch.full((1, 200), -1)
    members[0, [5, 199]], rows.prompt_lengths[2] = torch.tensor([1, 0]), 0
    compare(kernels, (new, cache, rows._replace(members=members)))


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((8, 8), DTYPES[1]), ((80, 80), DTYPES[0]), ((192, 128), DTYPES[1]), ((512, 512), DTYPES[1])],
)
def test_head_widths(kernels, widths, dtype):
    inputs = decode_inputs([(20, [3, 1])], dtype, heads=2, key_heads=1, widths=widths)
    compare(kernels, inputs, AttentionOptions(widths[0] ** -0.5))


def test_a_cache_with_gaps_is_refused(kernels):
    new, cache, rows = decode_inputs([(4, [3, 3])])
    cache = LayerCache(*(part[:, :, :4] for part in on_device(*cache)))
    with pytest.raises(ValueError, match="contiguous"):
        kernels.decode_attention(*on_device(*new), cache, rows, PLAIN)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="CUDA graphs need a GPU")
def test_a_captured_step_follows_its_rows(kernels):
    new, plain, later = decode_inputs([(200, [150, 3]), (30, [70])])
    cache, rows, inputs = LayerCache(*on_device(*plain)), DecodeRows(*on_device(*later)), on_device(*new)
    kernels.decode_attention(*inputs, cache, rows, PLAIN)
    rows.places.zero_()
    rows.prompt_lengths.fill_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = kernels.decode_attention(*inputs, cache, rows, PLAIN)
    for captured, wanted in zip(rows, later, strict=True):
        captured.copy_(wanted)
    graph.replay()
    assert_equal_to_rounding(output, decode_attention(*new, plain, later, PLAIN))
