from contextlib import closing

import pytest
import torch
from transformers import get_scheduler

from tetherlm.distributed.world import World
from tetherlm.errors import RunError
from tetherlm.trainer import state_files
from tetherlm.trainer.optimizer import AdamOptions, Optimizer
from tetherlm.training.schedule import Schedule


def optimizer_of(module, max_grad_norm=1.0):
    weights = module.named_parameters()
    masters = {name: one if one.dtype == torch.float32 else one.detach().float() for name, one in weights}
    return Optimizer(
        dict(module.named_parameters()), masters, World(torch.device("cpu")), AdamOptions(max_grad_norm)
    )


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)).to(dtype)


def backward(module, step):
    """Two micro-batches, of a size that takes the norm above 1 on odd steps only."""
    batches = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(step))
    for batch in batches.to(module[0].weight.dtype):
        (module(batch).square().mean() * (10 if step % 2 else 0.1)).backward()


def take_step(optimizer, module, step):
    optimizer.gradient.zero_()
    optimizer.attach_gradient()
    backward(module, step)
    norm = optimizer.clip_gradient()
    optimizer.step(0.01 / (1 + step))
    return norm


@pytest.mark.parametrize("limit", [1.0, 0.0])
def test_it_equals_stock_adamw_with_clipping(limit):
    ours, theirs = network(), network()
    optimizer, stock = optimizer_of(ours, limit), torch.optim.AdamW(theirs.parameters(), weight_decay=0.0)
    norms = []
    for step in range(12):
        ours.zero_grad()  # As a callback might.
        norms.append(take_step(optimizer, ours, step))
        stock.zero_grad()
        backward(theirs, step)
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit or torch.inf)
        stock.param_groups[0]["lr"] = 0.01 / (1 + step)
        stock.step()
        assert norms[-1] == pytest.approx(norm.item(), rel=1e-5)
    assert min(norms) < 1 < max(norms)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3, 10, 15])
def test_schedules_equal_those_of_transformers(kind, warmup):
    stock = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    schedule = get_scheduler(kind.replace("constant", "constant_with_warmup"), stock, warmup, 10)
    for done in range(10):
        assert Schedule(0.3, kind, warmup, 10).rate(done) == pytest.approx(schedule.get_last_lr()[0])
        stock.step()
        schedule.step()


def test_small_updates_of_a_bfloat16_weight_are_not_rounded_away():
    module = torch.nn.ParameterDict({"w": torch.ones(1, dtype=torch.bfloat16)})
    optimizer = optimizer_of(module)
    for step in range(1, 4001):
        optimizer.gradient.zero_()
        module["w"].sum().backward()
        optimizer.step(1e-6)
        if step == 1000:
            assert optimizer.masters["w"].item() == pytest.approx(0.999, abs=3e-5)
    assert module["w"].item() == 1 - 2**-8


def test_bfloat16_gradients_add_up_in_float32():
    module = torch.nn.ParameterDict({"w": torch.ones(1, dtype=torch.bfloat16)})
    module["w"].grad = torch.ones(1, dtype=torch.bfloat16)  # Left by a user's own backward pass.
    with closing(optimizer_of(module, 0.0)) as optimizer:
        for _ in range(1001):
            module["w"].sum().backward()
        assert optimizer.clip_gradient() == 1001


@pytest.mark.parametrize("gradient", [torch.nan, -torch.inf])
def test_nothing_that_is_not_finite_passes(gradient):
    module = network()
    optimizer = optimizer_of(module)
    (module[2].bias.sum() * gradient).backward()
    with pytest.raises(RunError, match="the step was not taken"):
        optimizer.clip_gradient()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_that_spans_several_files_loads_exactly(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(state_files, "_FILE_BYTES", 120)
    first, second = network(dtype), network(dtype)
    saved, loaded = optimizer_of(first), optimizer_of(second)
    for step in range(3):
        take_step(saved, first, step)
    saved.writer(tmp_path)(tmp_path)
    assert len(list(tmp_path.iterdir())) > 3
    (tmp_path / "._state-00001.safetensors").write_text("what macOS leaves on some disks")
    loaded.load(tmp_path, 3)
    assert take_step(saved, first, 3) == take_step(loaded, second, 3)
    torch.testing.assert_close(loaded.masters, saved.masters, rtol=0, atol=0)
