"""A stand-in GPU for the compilers: Dynamo, Inductor and Triton compile for a named card, and nothing runs.

Tensors are fake, with shapes but no values. It needs a process that `no_driver` has started.
"""

import re
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import MockTensor

from tests.gpu.cards import CARDS, CUDA
from tetherlm.ops.kernels import flex

# Besides views, these operations launch nothing.
_FREE = re.compile(r"empty|^(_unsafe_view|detach|lift_fresh|device|alias)$|^(sym|is)_")


class Launch(NamedTuple):
    """`shared_bytes` is 0 for PyTorch's own kernels, and for those that were not compiled to the end."""

    name: str
    shared_bytes: int = 0


class Compiler:
    """`launches` grows with each Triton launch, and inside `counting()` with PyTorch's own too."""

    def __init__(self, builds):
        self.launches, self._builds = [], builds

    @property
    def graphs(self):
        """How many graphs Dynamo has compiled."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    @contextmanager
    def counting(self):
        self.launches = []
        with _EagerLaunches(self.launches):
            yield self.launches

    def _patches(self):
        run_kernel = triton.JITFunction.run

        def build_generated(tuner, *_, **__):
            configs = tuner.configs if self._builds(tuner.inductor_meta["kernel_name"]) else ()
            sizes = [tuner._precompile_config(config).kernel.metadata.shared for config in configs]
            tuner.shared_bytes = min(sizes, default=0)  # Inductor passes over the configs that do not fit.

        def launch_generated(tuner, *_, **__):
            self.launches.append(Launch(tuner.inductor_meta["kernel_name"], tuner.shared_bytes))

        def launch_written(kernel, *arguments, warmup, **options):
            shared_bytes = 0
            if self._builds(kernel.__name__):
                arguments = tree_map_only(torch.Tensor, lambda tensor: MockTensor(tensor.dtype), arguments)
                shared_bytes = run_kernel(kernel, *arguments, warmup=True, **options).metadata.shared
            self.launches.append(Launch(kernel.__name__, shared_bytes))

        yield mock.patch.multiple(CachingAutotuner, precompile=build_generated, run=launch_generated)
        yield mock.patch.object(triton.JITFunction, "run", launch_written)


class _EagerLaunches(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = getattr(operation, "overloadpacket", operation).__name__
        on_gpu = any(torch.is_tensor(leaf) and leaf.is_cuda for leaf in tree_leaves((result, args[:1])))
        if on_gpu and not getattr(operation, "is_view", False) and not _FREE.search(name):
            self._launches.append(Launch(name))
        return result


@contextmanager
def compiling_for(capability, builds=lambda name: True):
    """Yields a `Compiler`. Only the kernels whose names `builds` accepts go through Triton, which is slow."""
    compiler = Compiler(builds)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with ExitStack() as stack:
        for patch in (*_card(CARDS[capability]), *_no_device_work(), *compiler._patches()):
            stack.enter_context(patch)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield compiler


def _card(card):
    """What PyTorch and Triton ask of a device."""
    answers = card.answers() | {
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
        "_DeviceGuard": nullcontext,
    }
    yield mock.patch.multiple(torch.cuda, **answers)
    answers |= dict.fromkeys(["exchange_device", "maybe_exchange_device", "get_raw_stream"], lambda _: 0)
    shared = {name: staticmethod(answer) for name, answer in answers.items() if hasattr(CudaInterface, name)}
    yield mock.patch.multiple(CudaInterface, **shared)
    yield mock.patch.object(CudaInterface.Worker, "get_device_properties", shared["get_device_properties"])
    yield mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True)
    yield mock.patch.multiple(
        torch.accelerator, is_available=lambda: False, current_accelerator=lambda *_, **__: None
    )
    driver = SimpleNamespace(
        get_current_device=lambda: card.capability,  # Triton keeps its compiled kernels by device.
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    yield mock.patch.object(triton.runtime.driver, "_active", driver)
    yield mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu")
    yield mock.patch("torch.utils._triton.has_triton", lambda: True)
    yield mock.patch("torch._inductor.scheduler.has_triton", lambda: True)


def _no_device_work():
    """Inductor's wrappers allocate and look at addresses in C++, and some of its passes time or compute."""

    def allocate(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device=CUDA)

    yield mock.patch.multiple(
        torch._C._dynamo.guards,
        create=True,
        _empty_strided_cuda=allocate,
        _reinterpret_tensor=lambda tensor, size, stride, offset=0: allocate(size, stride, tensor.dtype),
        assert_alignment=lambda *_: None,
        copy_if_misaligned=lambda tensor: tensor,
        copy_misaligned=lambda tensor: tensor,
    )
    yield mock.patch("torch._inductor.output_code.align_inputs_from_check_idxs", lambda run, *_, **__: run)
    yield mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
    yield mock.patch.object(flex, "block_mask", flex.block_mask.__wrapped__)  # Its cache goes by values.
    yield torch._inductor.config.patch(
        shape_padding=False,
        joint_graph_constant_folding=False,
        use_static_cuda_launcher=False,
        # What is compiled here must never be served to a real GPU.
        fx_graph_cache=False,
        autotune_local_cache=False,
    )
    yield torch._functorch.config.patch(enable_autograd_cache=False)
