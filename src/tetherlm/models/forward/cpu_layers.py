"""Faster forwards on a CPU. A module is fused only if its code is the very code that the kernel replaces."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.pytorch_utils import Conv1D

from tetherlm.models.forward.hook import ForwardPass, current_pass
from tetherlm.models.forward.patches import ForwardPatch
from tetherlm.ops.linear import embedding, gains_from_linear, linear
from tetherlm.ops.native.pointwise import rms_norm, rotate, swiglu

_ROTARY = "apply_rotary_pos_emb"


class Linear(ForwardPatch[nn.Linear]):
    @staticmethod
    def serves(module: nn.Module) -> bool:
        return type(module) in (nn.Linear, Conv1D) and gains_from_linear(module.get_parameter("weight"))

    def run(self, running: ForwardPass, inputs: Tensor) -> Tensor:  # type: ignore[override]
        layer = self.module
        return linear(
            inputs, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias, running.native
        )


class Embedding(ForwardPatch[nn.Embedding]):
    @staticmethod
    def serves(module: nn.Module) -> bool:
        is_plain = type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq)
        return is_plain and gains_from_linear(module.get_parameter("weight"))

    def run(self, running: ForwardPass, ids: Tensor) -> Tensor:  # type: ignore[override]
        return embedding(ids, self.module.weight, self.module.padding_idx)


class Norm(ForwardPatch[nn.Module]):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._offset = _norm_offset(type(module)) or 0.0

    @staticmethod
    def serves(module: nn.Module) -> bool:
        return _norm_offset(type(module)) is not None and module.get_parameter("weight").is_cpu

    def run(self, running: ForwardPass, inputs: Tensor) -> Tensor:  # type: ignore[override]
        weight, offset = self.module.get_parameter("weight"), self._offset
        if not running.native or weight.dtype != inputs.dtype or weight.shape != inputs.shape[-1:]:
            return self.stock(inputs)
        return rms_norm(inputs, weight, getattr(self.module, "eps" if offset else "variance_epsilon"), offset)


class GatedMlp(ForwardPatch[nn.Module]):
    @staticmethod
    def serves(module: nn.Module) -> bool:
        is_silu = type(getattr(module, "act_fn", None)) in (nn.SiLU, SiLUActivation)
        return (
            is_silu
            and _same_code(type(module).forward, _of("llama").LlamaMLP.forward)
            and next(module.parameters()).is_cpu
        )

    def run(self, running: ForwardPass, inputs: Tensor) -> Tensor:  # type: ignore[override]
        if not running.native:
            return self.stock(inputs)
        gate, up, down = (self.module.get_submodule(name) for name in ("gate_proj", "up_proj", "down_proj"))
        return down(swiglu(gate(inputs), up(inputs)))


@contextmanager
def fused_rotary(decoder: nn.Module) -> Iterator[None]:
    """Rotation is a function of the model's source file, not a module, so it is replaced there."""
    source, llama = sys.modules[type(decoder).__module__], _of("llama")
    names = _ROTARY, "rotate_half"
    is_replaced = isinstance(getattr(source, _ROTARY, None), _Rotary)
    if is_replaced or not all(
        _same_code(getattr(source, name, None), getattr(llama, name)) for name in names
    ):
        yield
        return
    stock = getattr(source, _ROTARY)
    setattr(source, _ROTARY, _Rotary(stock))
    try:
        yield
    finally:
        setattr(source, _ROTARY, stock)


class _Rotary:
    def __init__(self, stock: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self.__wrapped__ = stock

    def __call__(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: int, **kwargs: int
    ) -> tuple[Tensor, ...]:
        running = current_pass.get()
        is_usual = (
            not (args or kwargs) and cos.shape == sin.shape == (1, *query.shape[2:]) and len(query) == 1
        )
        if not (
            running and running.native and is_usual and query.dtype == key.dtype == cos.dtype == sin.dtype
        ):
            return self.__wrapped__(query, key, cos, sin, *args, **kwargs)
        return tuple(
            rotate(one[0].transpose(0, 1), cos[0], sin[0]).transpose(0, 1)[None] for one in (query, key)
        )


def _norm_offset(kind: type[nn.Module]) -> float | None:
    """What a norm of this class adds to its weight, if it is one that the kernel can compute."""
    if not kind.__name__.endswith("RMSNorm"):
        return None
    if _same_code(kind.forward, _of("llama").LlamaRMSNorm.forward):
        return 0.0
    gemma = _of("gemma").GemmaRMSNorm
    return (
        1.0
        if _same_code(kind.forward, gemma.forward) and _same_code(getattr(kind, "_norm", None), gemma._norm)
        else None
    )


def _of(family: str) -> ModuleType:
    return import_module(f"transformers.models.{family}.modeling_{family}")


def _same_code(first: object, second: object) -> bool:
    """transformers copies code from model to model, so relatives have the same instructions."""

    def instructions(function: Any) -> object:
        # The `kernels` library turns a function into a module, whose forward calls it.
        if isinstance(function := inspect.unwrap(function), nn.Module):
            function = next(iter(inspect.getclosurevars(type(function).forward).nonlocals.values()), None)
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        return code and (
            code.co_code,
            code.co_names,
            [one for one in code.co_consts if one != function.__doc__],
        )

    return instructions(first) is not None and instructions(first) == instructions(second)
