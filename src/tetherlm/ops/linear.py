"""Float32 matrix products on an x86 CPU, by the library and operand order that are fastest for their shape.

The choice follows from the processor and the shapes, never from a timing, so that results repeat.
"""

import platform
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tetherlm.ops.autograd import Context

_HAS_ONEDNN = (
    platform.machine() in ("x86_64", "AMD64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_CPU_INFO = Path("/proc/cpuinfo")
# PyTorch's default, MKL, leaves AMD's AVX-512 unused, and oneDNN is then twice as fast.
_PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
# Below this many weights, the cost of choosing outweighs the gain.
_SMALLEST_WEIGHT = 2**16
_FEW_ROWS = 64
_TALL = 8


def gains_from_linear(weight: Tensor) -> bool:
    return (
        _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_WEIGHT
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, which is also its plain twin."""
    if not gains_from_linear(weight) or not inputs.numel():
        return functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    product = _Linear.apply if torch.is_grad_enabled() else _product
    return product(rows, weight, bias).view(*inputs.shape[:-1], len(weight))


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _PREFERS_ONEDNN:
        return _by_onednn(rows, weight, bias)
    if len(rows) > _FEW_ROWS or not weight.is_contiguous():
        return functional.linear(rows, weight, bias)
    # Both libraries repack their second operand, so in decoding that should be the small one.
    is_head = len(weight) > _TALL * weight.shape[1]
    turned = _by_onednn(weight, rows) if is_head else weight @ rows.T
    product = turned.T.clone(memory_format=torch.contiguous_format)
    return product if bias is None else product.add_(bias)


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN reads a weight in row or in column order, but no other strides.
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen weight needs no copy of its input, which is much of what LoRA saves.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if for_rows else None,
            _product(grad.T, rows.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
