"""Which way a model is run. The load check chooses it once, before memory is planned."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tetherlm.models.forward.hook import UnsupportedModel
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.kernel_check import AttentionShape
from tetherlm.text import first_line

log = logging.getLogger(__name__)

StateShapes = dict[str, tuple[torch.Size, torch.dtype]]

# An optimization is named by its flag in `Route`, or for a kernel by its field in `Backend`.
_FLAGS = {
    "compiled": "compiled layers",
    "graphs": "CUDA graphs",
    "shares_prefill": "sharing a prompt's cache",
    "pads": "padded batches",
    "stock_cache": "this model's own cache",
}


@dataclass(frozen=True)
class Route:
    plain_reason: str | None = None
    # On the fast path: each attention call and each recurrent layer of a pass, and what makes them faster.
    attention: tuple[AttentionShape, ...] = ()
    states: tuple[StateShapes, ...] = ()
    backend: Backend = PYTORCH
    native: bool = False  # Whether the kernels are those for a CPU, which also fuse parts of layers.
    compiled: bool = False
    graphs: bool = False
    # On the plain path.
    shares_prefill: bool = True
    pads: bool = True
    stock_cache: bool = True

    @property
    def fast(self) -> bool:
        return self.plain_reason is None

    @property
    def kernels(self) -> list[str]:
        """The operations that do not use their plain twin."""
        return [name for name, kernel in vars(self.backend).items() if kernel is not getattr(PYTORCH, name)]

    @property
    def can_capture(self) -> bool:
        """The plain decode attention reads values back from the device, which a CUDA graph cannot do."""
        return "decode_attention" in self.kernels

    def with_kernels(self, backend: Backend, native: bool = False) -> "Route":
        """A kernel that raises then does so as `OptimizationFailed`, so that it alone is given up."""
        names = replace(self, backend=backend).kernels
        guarded = {name: partial(_call_kernel, name, getattr(backend, name)) for name in names}
        return replace(self, backend=replace(backend, **guarded), native=native)

    def switched_off(self, optimization: str) -> "Route":
        if optimization in _FLAGS:
            return replace(self, **{optimization: False})  # type: ignore[arg-type]
        route = replace(self, backend=replace(self.backend, **{optimization: getattr(PYTORCH, optimization)}))
        return replace(route, graphs=route.graphs and route.can_capture)

    def without(self, optimization: str, reason: str) -> "Route":
        """`switched_off`, with a warning."""
        name = _FLAGS.get(optimization, f"the kernel for {optimization}")
        log.warning("Running without %s, which is slower: %s.", name, reason)
        return self.switched_off(optimization)

    def __str__(self) -> str:
        if not self.fast:
            return f"plain: {self.plain_reason}"
        optimizations = {
            "kernels": self.kernels,
            "compiled layers": self.compiled,
            "CUDA graphs": self.graphs,
        }
        return ", ".join(["fast", *(name for name, used in optimizations.items() if used)])


class OptimizationFailed(Exception):
    """An optimization that passed the load check failed later. The work is started again without it."""

    def __init__(self, optimization: str, error: Exception) -> None:
        super().__init__(reason_of(error))
        self.optimization = optimization


def _call_kernel(name: str, kernel: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    try:
        return kernel(*args, **kwargs)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise OptimizationFailed(name, error) from error


def reason_of(error: Exception) -> str:
    """One line, for a message that says why a path was not taken."""
    line = first_line(error)
    is_ours = isinstance(error, UnsupportedModel | OptimizationFailed)
    return line if is_ours else f"a trial raised {type(error).__name__} ({line})"
