"""Matrix products on a CPU, by the library and operand order that are fastest for their shape.

The choice follows from the processor and the shapes, never from a timing, so that results repeat.
"""

import platform
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tetherlm.ops.autograd import Context, gradient_buffer
from tetherlm.ops.native.backend import few_rows

_HAS_ONEDNN = (
    platform.machine() in ("x86_64", "AMD64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_CPU_INFO = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
# PyTorch's default, MKL, leaves AMD's AVX-512 unused, and oneDNN is then twice as fast.
_PREFERS_ONEDNN = (
    _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in _CPU_INFO
)
HAS_BFLOAT16 = _HAS_ONEDNN and any(flag in _CPU_INFO for flag in ("avx512_bf16", "amx_bf16"))
# Intel's matrix units are much faster than the vectors that our kernel uses.
_HAS_AMX = _HAS_ONEDNN and "amx_bf16" in _CPU_INFO
# Below this many weights, the cost of choosing outweighs the gain.
_SMALLEST_WEIGHT = 2**16
# Up to this many rows, copying the weights into a library's order costs a good part of the product.
_FEW_ROWS = 192
_TALL = 8


def gains_from_linear(weight: Tensor) -> bool:
    return weight.is_cpu and weight.is_floating_point() and weight.numel() >= _SMALLEST_WEIGHT


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, native: bool = False) -> Tensor:
    """`torch.nn.functional.linear`, which is also its plain twin. `native` allows our C kernel."""
    if not gains_from_linear(weight) or not inputs.numel() or inputs.dtype != weight.dtype:
        return functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    product = _Linear.apply if torch.is_grad_enabled() else _product
    return product(rows, weight, bias, native).view(*inputs.shape[:-1], len(weight))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, with no temporary where the library can do without."""
    if left.dtype == total.dtype and not (_PREFERS_ONEDNN and total.is_cpu):
        total.addmm_(left, right)
    else:
        total += linear(left, right.T)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None, native: bool = False) -> Tensor:
    is_few = len(rows) <= _FEW_ROWS and weight.is_contiguous()
    if is_few and native and not (_HAS_AMX and weight.dtype == torch.bfloat16):
        return few_rows(rows, weight, bias)
    if weight.dtype != torch.float32 or not _HAS_ONEDNN:
        return functional.linear(rows, weight, bias)
    if _PREFERS_ONEDNN:
        return _by_onednn(rows, weight, bias)
    if not is_few:
        return functional.linear(rows, weight, bias)
    # Both libraries repack their second operand, so in decoding that should be the small one.
    is_head = len(weight) > _TALL * weight.shape[1]
    turned = _by_onednn(weight, rows) if is_head else weight @ rows.T
    product = turned.T.clone(memory_format=torch.contiguous_format)
    return product if bias is None else product.add_(bias)


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN reads a weight in row or in column order, but no other strides.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, rows: Tensor, weight: Tensor, bias: Tensor | None, native: bool) -> Tensor:
        # A frozen weight needs no copy of its input, which is much of what LoRA saves.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.notes = gradient_buffer(weight)
        return _product(rows, weight, bias, native)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), buffer = ctx.saved_tensors, ctx.notes
        for_rows, for_weight, for_bias, _ = ctx.needs_input_grad
        if for_weight and buffer is not None:
            add_product(buffer, grad.T, rows)
        return (
            _product(grad, weight.T) if for_rows else None,
            _product(grad.T, rows.T) if for_weight and buffer is None else None,
            grad.sum(0) if for_bias else None,
            None,
        )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.notes = ids.flatten(), gradient_buffer(weight), padding_id
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[None, None, None]:
        ids, buffer, padding_id = ctx.notes
        rows = grad.reshape(len(ids), -1).float()
        buffer.index_add_(0, ids, rows if padding_id is None else rows * (ids != padding_id)[:, None])
        return None, None, None


def embedding(ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
    """`torch.nn.functional.embedding`, whose backward would make a whole table of zeros for each pass."""
    if gradient_buffer(weight) is None:
        return functional.embedding(ids, weight, padding_id)
    return _Embedding.apply(ids, weight, padding_id)
