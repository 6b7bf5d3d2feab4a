import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tetherlm.ops.head import head_logprobs, logprobs
from tetherlm.ops.linear import linear
from tetherlm.ops.logits import LogitTransform

TRANSFORMS = st.builds(LogitTransform, st.floats(0.5, 2), st.none() | st.just(3.0), st.floats(0.5, 2))


def logp(logits, target, transform):
    weight = torch.tensor(logits)[:, None]
    return head_logprobs(torch.ones(1, 1), weight, None, torch.tensor([target]), transform, 1)[0].item()


def test_soft_cap_and_temperature_on_literal_numbers():
    assert logp([124.0, 0.0], 1, LogitTransform(cap=30)) == pytest.approx(-29.98, abs=0.005)
    assert logp([0.0, 1.0], 1, LogitTransform(temperature=0.5)) == pytest.approx(-0.127, abs=5e-4)


@given(st.integers(1, 9), st.integers(2, 700), st.integers(1, 4000), st.booleans(), TRANSFORMS)
def test_the_tiled_head_equals_its_plain_twin(tokens, vocabulary, tile, biased, transform):
    torch.manual_seed(vocabulary)
    inputs = [torch.randn(tokens, 6), torch.randn(vocabulary, 6), torch.randn(vocabulary)][: 2 + biased]
    inputs = [part.requires_grad_() for part in inputs]
    targets, grad = torch.randint(vocabulary, (tokens,)), torch.randn(tokens)
    tiled = head_logprobs(*[*inputs, None][:3], targets, transform, tile)
    plain = logprobs(transform(functional.linear(*inputs)), targets)
    torch.testing.assert_close(tiled, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(result[0], inputs, grad) for result in (tiled, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prefers_onednn", [False, True])
@pytest.mark.parametrize("rows", [(1,), (2, 19), (70,)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided", "tall"])
def test_linear_equals_its_plain_twin(rows, layout, prefers_onednn, monkeypatch):
    monkeypatch.setattr("tetherlm.ops.linear._PREFERS_ONEDNN", prefers_onednn)
    torch.manual_seed(0)
    weights = {
        "rows": torch.randn(300, 256),
        "columns": torch.randn(256, 300).T,
        "strided": torch.randn(300, 512)[:, ::2],
        "tall": torch.randn(2100, 256),
    }
    outputs = len(weights[layout])
    inputs = [
        part.requires_grad_() for part in (torch.randn(*rows, 256), weights[layout], torch.randn(outputs))
    ]
    outputs, grad = (linear(*inputs), functional.linear(*inputs)), torch.randn(*rows, outputs) / 4
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output, inputs, grad) for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_in_bfloat16_the_tiles_products_are_summed_unrounded():
    """The weights have a large common part, which cancels between the tiles."""
    torch.manual_seed(0)
    hidden, weight = torch.zeros(4, 16).bfloat16(), (torch.randn(1024, 16) + 30).bfloat16()
    gradients = []
    for tile in (1, 2**20):
        logps, _ = head_logprobs(
            hidden.requires_grad_(), weight, None, torch.arange(4), LogitTransform(), tile
        )
        gradients += torch.autograd.grad(logps.sum(), hidden)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=2**-7)
