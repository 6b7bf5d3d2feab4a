"""What the hand-written gradients share."""

from typing import Any, Protocol

from torch import Tensor

GRADIENT_BUFFER = "tetherlm_gradient"


class Context(Protocol):
    """The `ctx` of an autograd function. `notes` is whatever else its forward leaves for its backward."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    notes: Any

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, by the operation whose backward adds repeated rows in a fixed order on this device."""
    return values.index_select(0, rows) if values.is_cpu else values[rows]


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """Where an optimizer wants this weight's gradient added in float32, which saves making it apart."""
    return getattr(weight, GRADIENT_BUFFER, None)
