"""Which way a model is run. It is settled once, by the load check, before memory is planned."""

import logging
from dataclasses import dataclass, replace
from typing import Literal

import torch

from tetherlm.models.forward.hook import UnsupportedModel
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.twins import AttentionShape
from tetherlm.text import first_line

log = logging.getLogger(__name__)

Optimization = Literal["compiled", "graphs", "shares_prefill", "pads", "stock_cache"]
StateShapes = dict[str, tuple[torch.Size, torch.dtype]]

_OPTIMIZATIONS: dict[Optimization, str] = {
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

    def without(self, optimization: Optimization, reason: str) -> "Route":
        log.warning("Running without %s, which is slower: %s.", _OPTIMIZATIONS[optimization], reason)
        return replace(self, **{optimization: False})  # type: ignore[arg-type]

    def __str__(self) -> str:
        if not self.fast:
            return f"plain: {self.plain_reason}"
        optimizations = {
            "kernels": self.backend != PYTORCH,
            "compiled layers": self.compiled,
            "CUDA graphs": self.graphs,
        }
        return ", ".join(["fast", *(name for name, used in optimizations.items() if used)])


class OptimizationFailed(Exception):
    """An aid that passed the load check failed later. The work is started again without it."""

    def __init__(self, optimization: Optimization, error: Exception) -> None:
        super().__init__(reason_of(error))
        self.optimization = optimization


def reason_of(error: Exception) -> str:
    """One line, for a message that says why a path was not taken."""
    line = first_line(error)
    is_ours = isinstance(error, UnsupportedModel | OptimizationFailed)
    return line if is_ours else f"a trial raised {type(error).__name__} ({line})"
