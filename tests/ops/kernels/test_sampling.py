import pytest
import torch

from tests.ops.kernels.twins import DTYPES, assert_equal_to_rounding, on_device
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.sampling import keep_likeliest, sample, sample_key


def keys_and_position(rows, position):
    return torch.tensor([sample_key(position, row) for row in range(rows)]), position + torch.arange(rows)


def compare(kernels, raw, position, transform):
    inputs = raw, *keys_and_position(len(raw), position)
    tokens, logps = kernels.sample(*on_device(*inputs), transform)
    expected_tokens, expected_logps = sample(*inputs, transform)
    torch.testing.assert_close(tokens.cpu(), expected_tokens)
    assert_equal_to_rounding(logps, expected_logps)
    return tokens


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("vocabulary", "position", "transform"),
    [
        (5, 0, LogitTransform()),
        (512, 7, LogitTransform(0.5, None, 0.7)),
        (4100, 70_000, LogitTransform(2.0, 3.0, 1.3)),
    ],
)
def test_tokens_and_log_probs_equal_the_plain_twin(kernels, dtype, vocabulary, position, transform):
    torch.manual_seed(vocabulary)
    compare(kernels, torch.randn(6, vocabulary).to(dtype), position, transform)


def test_a_vocabulary_of_more_blocks_than_one_step_holds(kernels):
    raw = torch.full((5, 132_000), -torch.inf)
    raw[:, [300, 131_999]] = 0
    assert set(compare(kernels, raw, 1, LogitTransform()).tolist()) == {300, 131_999}


def test_filtered_logits(kernels):
    torch.manual_seed(0)
    compare(kernels, keep_likeliest(torch.randn(6, 2000) * 50, 3, 1.0), 2, LogitTransform(temperature=0.5))


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_nan_logits_show_in_the_log_prob_and_still_give_a_real_token(kernels):
    raw = torch.zeros(2, 300)
    raw[0], raw[1, 280] = torch.nan, torch.nan
    tokens, logps = kernels.sample(*on_device(raw, *keys_and_position(2, 0)), LogitTransform())
    assert logps.isnan().all()
    assert all(0 <= token < 300 for token in tokens.tolist())
