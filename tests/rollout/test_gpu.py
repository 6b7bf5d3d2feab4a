"""Kernels, compiled layers and CUDA graphs together, on a real GPU."""

import pytest
import torch

from tests.models.comparing import (
    EPISODES,
    TILE,
    assert_samples_as_stock,
    assert_scores_as_stock,
    ids_of,
    routed,
    warnings_in,
)
from tests.tiny import tiny_model
from tetherlm.models.io.adapters import add_lora
from tetherlm.rollout.engine import Engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
EVERYTHING = "fast, kernels, compiled layers, CUDA graphs"


def on_the_gpu(module):
    from tetherlm.ops.kernels import GPU

    return routed(module, kernels=GPU, compiling=True, graphs=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_whole_gpu_route_equals_the_stock_forward(family, caplog):
    model = on_the_gpu(tiny_model(family).cuda())
    for checkpointing in (False, True):
        assert_scores_as_stock(model, checkpointing=checkpointing)
    assert_samples_as_stock(model, size=16, length=40)
    assert not warnings_in(caplog)
    assert str(model.route) == EVERYTHING


def test_graphs_see_updated_weights():
    model = on_the_gpu(tiny_model().cuda())
    engines = Engine(model)
    before = ids_of(assert_samples_as_stock(model, engines=engines))
    model.score(EPISODES, 1.0, TILE)[0].sum().backward()
    torch.optim.SGD(model.module.parameters(), 0.01).step()
    assert ids_of(assert_samples_as_stock(model, engines=engines)) != before
    assert model.route.graphs


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_is_identical_in_bfloat16(lora):
    module = tiny_model().to("cuda", torch.bfloat16)
    model = on_the_gpu(add_lora(module, 4, 8, None, seed=0) if lora else module)
    assert str(model.route) == EVERYTHING
    with torch.no_grad():
        expected = model.frozen_copy().score(EPISODES, 1.0, TILE)[0]
    assert torch.equal(model.score(EPISODES, 1.0, TILE)[0], expected)


def test_a_model_that_waits_for_the_gpu_samples_without_graphs(caplog):
    module = tiny_model().cuda()

    def wait(_module, _inputs, output):
        output.sum().item()

    module.model.norm.register_forward_hook(wait)
    model, stream = on_the_gpu(module), torch.cuda.current_stream()
    assert_samples_as_stock(model)
    [warning] = warnings_in(caplog)
    assert "without CUDA graphs" in warning
    assert torch.cuda.current_stream() == stream
    assert torch.rand(4, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
