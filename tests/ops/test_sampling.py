import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.sampling import keep_likeliest, sample, sample_key


def keys(count):
    return torch.tensor([sample_key(0, row) for row in range(count)])


def test_samples_follow_the_softmax_across_blocks_and_positions():
    logits = torch.full((600,), -torch.inf)
    support = torch.tensor([0, 255, 256, 300, 599])
    logits[support] = torch.tensor([0.0, 1.0, -1.0, 0.5, 0.2])
    draws = [
        sample(logits.expand(8000, -1), keys(8000), torch.full((8000,), position), LogitTransform())[0]
        for position in (0, 1)
    ]
    pairs = torch.bincount(draws[0] * 600 + draws[1], minlength=600**2).view(600, 600)[support][:, support]
    expected = 8000 * torch.outer(*[logits[support].softmax(0)] * 2)
    assert pairs.sum() == 8000
    # The 99.9th percentile of chi-square with 24 degrees of freedom.
    assert ((pairs - expected).square() / expected).sum() < 51.2


def test_the_sampler_reports_log_probs_at_its_temperature():
    logits = torch.tensor([[0.0, 1.0]]).expand(64, -1)
    tokens, logps = sample(logits, keys(64), torch.zeros(64).long(), LogitTransform(temperature=0.5))
    assert logps[tokens == 1][0].item() == pytest.approx(-0.127, abs=5e-4)


def test_a_row_does_not_depend_on_its_batch():
    logits = torch.randn(9, 1000, generator=torch.Generator().manual_seed(0))
    together, _ = sample(logits, keys(9), torch.arange(9), LogitTransform())
    apart, _ = sample(logits[4:].flip(0), keys(9)[4:].flip(0), torch.arange(8, 3, -1), LogitTransform())
    assert torch.equal(together[4:], apart.flip(0))


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.6), (10, 0.8), (500, 0.01)])
def test_filters_equal_those_of_transformers(top_k, top_p):
    logits = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 50)(None, logits))
    assert torch.equal(keep_likeliest(logits, top_k, top_p), expected)
