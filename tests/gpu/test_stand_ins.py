"""Planted faults, which the stand-in device and its graphs must catch. test_compile.py has the compiler's."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gpu.simulated import simulated_gpu
from tetherlm.ops.upload import upload


@pytest.mark.parametrize(
    "mixing",
    [
        lambda values: values + torch.ones(3),
        lambda values: torch.cat([values, torch.ones(3)]),
        lambda values: torch.ones(3)[values.long()],
        lambda values: values.index_select(0, torch.arange(2)),
        lambda values: values * values.cpu(),
        lambda values: values.clone().requires_grad_().exp().backward(torch.ones(3)),
    ],
)
def test_mixed_devices_raise(gpu, mixing):
    with pytest.raises(RuntimeError, match="same device"):
        mixing(torch.ones(3, device="cuda"))


def test_neither_numpy_nor_a_kernel_takes_the_other_sides_tensor(gpu):
    with pytest.raises(TypeError, match="can't convert cuda"):
        torch.ones(3).cuda().numpy()
    with pytest.raises(ValueError, match="cpu tensor"):
        gpu.device.kernel(torch.add)(torch.ones(3).cuda(), torch.ones(3))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda values: values.sum().item(), 1),
        (lambda values: bool(values[0]), 1),
        (lambda values: values.tolist(), 1),
        (lambda values: values.cpu(), 1),
        (lambda values: (values.tolist(), values.tolist()), 1),
        (lambda values: (values.tolist(), values.exp().tolist()), 2),
        (lambda values: values[values > 0], 1),
        (lambda values: values[[0, 2]], 1),
        (lambda values: values.copy_(torch.zeros(3)), 1),
        (lambda values: torch.tensor([1.0], device=values.device), 1),
        (lambda values: torch.ones(3).to(values.device, non_blocking=True), 1),
        (lambda values: values * upload([1.0, 2.0, 3.0], values.device), 0),
        (lambda values: (values * torch.tensor(2.0)).softmax(0)[1:].double(), 0),
    ],
)
def test_each_wait_for_the_device_is_counted(gpu, work, waits):
    work(torch.ones(3, device="cuda"))
    assert len(gpu.device.waits) == waits


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        work()
    return graph


def test_a_replay_sees_updates_in_place_but_neither_new_addresses_nor_new_numbers(gpu):
    total, weight, factor = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda"), 2
    graph = captured(lambda: total.add_(weight * factor))
    assert total.item() == 0
    weight.add_(2)
    graph.replay()
    assert total.item() == 6
    weight.data, factor = weight * 100, 1000
    graph.replay()
    assert total.item() == 12


@pytest.mark.parametrize("work", [torch.Tensor.item, lambda values: upload([1], values.device)])
def test_a_capture_refuses_to_wait_or_to_upload(gpu, work):
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: work(torch.ones(1, device="cuda")))


def test_freeing_a_graph_breaks_the_others_of_its_stream(gpu):
    values = torch.ones(1, device="cuda")
    on_shared, on_own = captured(values.exp), captured(values.exp, stream=torch.cuda.Stream())
    captured(values.exp)
    gc.collect(0)
    on_own.replay()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        on_shared.replay()


def test_a_request_for_a_hub_kernel_is_noticed(qwen_folder):
    pytest.importorskip("kernels")
    with simulated_gpu() as gpu:
        model = AutoModelForCausalLM.from_pretrained(qwen_folder, use_kernels=False).cuda()
        with pytest.raises(ConnectionError):
            model.set_use_kernels(True)
    assert gpu.hub_kernels
