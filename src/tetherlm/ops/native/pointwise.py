"""Fused norms, activations and rotary positions. Their plain twins are transformers' own code."""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tetherlm.ops.autograd import Context
from tetherlm.ops.native.library import call


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """`inputs` over their root mean square along the last axis, times `offset + weight`."""
    return _Norm.apply(inputs.contiguous(), weight, float(epsilon), offset)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return _Swiglu.apply(gate.contiguous(), up.contiguous())


def rotate(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """For `heads (tokens, heads, D)` and angles `(tokens, D)`, which carry no gradient."""
    return _Rotation.apply(heads, cosines.contiguous(), sines.contiguous(), 1.0)


def _rows(values: Tensor) -> tuple[int, int]:
    return values.numel() // values.shape[-1], values.shape[-1]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        result = torch.empty_like(inputs)
        call("rms_norm", inputs, weight, result, *_rows(inputs), epsilon, offset)
        ctx.save_for_backward(inputs, weight)
        ctx.notes = epsilon, offset
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs = torch.empty_like(inputs)
        for_weight = torch.zeros(torch.get_num_threads(), len(weight), dtype=torch.float32)
        call(
            "rms_norm_backward",
            inputs,
            weight,
            grad.contiguous(),
            for_inputs,
            for_weight,
            *_rows(inputs),
            *ctx.notes,
        )
        return for_inputs, for_weight.sum(0), None, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor) -> Tensor:
        result = torch.empty_like(gate)
        call("swiglu", gate, up, result, *_rows(gate))
        ctx.save_for_backward(gate, up)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        for_gate, for_up = torch.empty_like(gate), torch.empty_like(up)
        call("swiglu_backward", gate, up, grad.contiguous(), for_gate, for_up, *_rows(gate))
        return for_gate, for_up


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, heads: Tensor, cosines: Tensor, sines: Tensor, sign: float) -> Tensor:
        result = heads.new_empty(heads.shape)
        call("rotate", heads.contiguous(), cosines, sines, result, *heads.shape, sign)
        ctx.save_for_backward(cosines, sines)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotation.apply(grad, *ctx.saved_tensors, -1.0), None, None, None
