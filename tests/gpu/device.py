"""A stand-in GPU with real values: tensors stay on the CPU, and those "on the GPU" have a marked storage.

It raises where CUDA would for mixed devices, and notes each time that the host would wait for the device.
"""

import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import tetherlm
from tests.gpu.cards import CUDA

CPU = torch.device("cpu")
_STOCK = torch._C.TensorBase
_SOURCE = f"{Path(tetherlm.__file__).parent}/"

# The host needs a value, or the size of a result.
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPIES = {"copy_", "_foreach_copy_"}
_NO_DATA = {"is_set_to", "set_", "_has_compatible_shallow_copy_type"}
_ONLY_ON_CUDA = {
    torch.ops.aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    torch.ops.aten.histc.default: lambda values, *rest: values.float().histc(*rest).to(values.dtype),
}


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _has_mark(tensor, mark):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), mark, False)


class Device(TorchDispatchMode):
    """`waits` has, for each wait, the lines of tetherlm's source that led to it, the innermost first.

    Several with no launch between them count as one, since the later ones find the device idle.
    """

    def __init__(self):
        super().__init__()
        self.waits, self.waits_before_backward = [], 0
        # The graph that is being captured, if any.
        self.graph = None
        self._in_kernel = self._downloading = self.is_busy = False

    def holds(self, tensor):
        return not self._in_kernel and _has_mark(tensor, "on_gpu")

    def wait(self):
        if self.graph:
            raise RuntimeError("operation not permitted when stream is capturing")
        lines, frame = [], sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(_SOURCE):
                lines.append(f"{frame.f_code.co_filename.removeprefix(_SOURCE)}:{frame.f_lineno}")
        if self.is_busy:
            self.waits.append(lines)
        self.is_busy = False

    def kernel(self, function):
        """`function` as a single launch: its tensors must be on the GPU, and nothing inside it is a wait."""

        def launch(*args, **kwargs):
            inputs = list(tensors_in([*args, *kwargs.values()]))
            if not all(map(self.holds, inputs)):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            return self._run(function, args, kwargs, written=inputs, context=self.unobserved)

        return launch

    @contextmanager
    def unobserved(self):
        """Inside this, every tensor is what it really is."""
        before, self._in_kernel = self._in_kernel, True
        try:
            with _disable_current_modes():
                yield
        finally:
            self._in_kernel = before

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if torch.is_inference_mode_enabled() and operation._can_decompose():
            with self:  # Otherwise autograd has already taken such an operation apart.
                return operation.decompose(*args, **kwargs)
        if operation.is_view:
            return operation(*args, **kwargs)
        inputs = list(tensors_in([*args, *kwargs.values()]))
        on_gpu, target = any(map(self.holds, inputs)), kwargs.get("device")
        in_backward = torch._C._current_graph_task_id() != -1
        if on_gpu:
            self._check(name, args, inputs)
        if on_gpu and in_backward:
            self.waits_before_backward = len(self.waits)
        if target and target.type == "cuda":
            if name == "_to_copy" and not on_gpu:
                self._copy_with_host(args[0], kwargs.get("non_blocking"))
            on_gpu, kwargs = True, kwargs | {"device": CPU}
        elif in_backward and not inputs:
            on_gpu = True  # Gradient formulas in C++ make their zeros on the real device.
        if not on_gpu or self._downloading or (name in _COPIES and not self.holds(inputs[0])):
            return operation(*args, **kwargs)
        written = inputs if operation._schema.is_mutable else ()
        return self._run(_ONLY_ON_CUDA.get(operation, operation), args, kwargs, written)

    def _run(self, function, args, kwargs, written, context=nullcontext):
        if self.graph:
            self.graph.protect(written)
        with context():
            result = function(*args, **kwargs)
        self.is_busy |= not isinstance(result, int | float)  # Reading a number launches nothing.
        outputs = list(tensors_in([result]))
        for output in outputs:
            output.untyped_storage().on_gpu = True
        if self.graph:
            self.graph.record(function, args, kwargs, outputs)
        return result

    def _check(self, name, args, inputs):
        """For an operation with an input on the GPU. A host's tensor with no axes is passed by value."""
        on_host = [tensor for tensor in inputs if not self.holds(tensor)]
        if name in _INDEXING and self.holds(args[0]):
            indices = list(tensors_in(args[1]))
            if any(index.dtype == torch.bool or (index.ndim and not self.holds(index)) for index in indices):
                self.wait()
            on_host = [tensor for tensor in tensors_in(args[2:]) if not self.holds(tensor)]
        if name in _COPIES and on_host:
            self._copy_with_host(on_host[0], non_blocking=any(args[2:]))
        elif name not in _NO_DATA and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        elif name in _READS:
            self.wait()

    def _copy_with_host(self, on_host, non_blocking):
        if self.graph or not (non_blocking and _has_mark(on_host, "is_page_locked")):
            self.wait()

    def patches(self):
        """C++ takes every tensor to be on the CPU, so these are answered in Python."""

        def to(tensor, *args, copy=False, **kwargs):
            if args and torch.is_tensor(args[0]):
                args = args[0].device, args[0].dtype, *args[1:]
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
            options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
            if not self.holds(tensor):
                return _STOCK.to(tensor, device, copy=copy, **options)
            if device is None or device.type == "cuda":
                return _STOCK.to(tensor, copy=copy, **options)
            self.wait()
            with mock.patch.object(self, "_downloading", True):
                return _STOCK.to(tensor, device, copy=True, **options)

        def numpy(tensor, force=False):
            if self.holds(tensor) and not force:
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return _STOCK.numpy(tensor.cpu(), force=force)

        def pin_memory(tensor):
            pinned = tensor.clone()
            pinned.untyped_storage().is_page_locked = True
            return pinned

        def made_then_moved(make):
            def made(data, *args, device=None, **kwargs):
                tensor = make(data, *args, **kwargs)
                return tensor if device is None else tensor.to(device)

            return made

        def pad_sequence(rows, *args, stock=torch._C._nn.pad_sequence):
            first, width = rows[0], max(map(len, rows))
            if not self.holds(first):
                return stock(rows, *args)
            batch_first, value, side = args
            assert side == "right"
            padded = [
                torch.cat([row, row.new_full((width - len(row), *row.shape[1:]), value)]) for row in rows
            ]
            return torch.stack(padded, 0 if batch_first else 1)

        yield mock.patch.multiple(
            torch.Tensor,
            device=property(lambda tensor: CUDA if self.holds(tensor) else _STOCK.device.__get__(tensor)),
            is_cuda=property(self.holds),
            is_cpu=property(lambda tensor: tensor.device == CPU),
            to=to,
            cpu=lambda tensor: to(tensor, CPU),
            cuda=lambda tensor, device=None: to(tensor, CUDA),
            tolist=lambda tensor: _STOCK.tolist(tensor.cpu()),
            numpy=numpy,
            pin_memory=pin_memory,
        )
        # `with torch.device(...)` looks these functions up once, and must find the real ones.
        _device_constructors()
        yield mock.patch.multiple(
            torch, tensor=made_then_moved(torch.tensor), as_tensor=made_then_moved(torch.as_tensor)
        )
        yield mock.patch.object(torch._C._nn, "pad_sequence", pad_sequence)
