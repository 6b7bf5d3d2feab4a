"""`torch.compile`, set up so that the code that passed the load check serves every later size."""

from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INDUCTOR_OPTIONS: dict[str, Any] = {
    # Rounding as eager code does keeps the policy's pass, with gradients, equal to the reference's.
    "emulate_precision_casts": True,
    # This fusion applies only above some size, so the first large pass would be compiled again.
    "triton.mix_order_reduction": False,
}


@cache
def compiled(function: Callable[Arguments, Result], fullgraph: bool = False) -> Callable[Arguments, Result]:
    """`function`, compiled once for any number of tokens from 2."""
    optimized = torch.compile(function, dynamic=True, fullgraph=fullgraph, options=_INDUCTOR_OPTIONS)

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with (
            # Each kind of layer needs its variants. Floats must be constants to be captured.
            torch._dynamo.config.patch(recompile_limit=32, specialize_float=True),
            # Otherwise sizes that happen to be equal at first, such as tokens and a width, must stay equal.
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            # The backward pass is compiled with the forward, where a failure can be caught.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            return optimized(*args, **kwargs)

    return run
