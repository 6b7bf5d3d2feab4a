"""Replaces the forward of one module, on the instance, and only for our own passes."""

from typing import Any, Generic, TypeVar

from torch import nn

from tetherlm.models.forward.hook import ForwardPass, current_pass

Module = TypeVar("Module", bound=nn.Module)


class ForwardPatch(Generic[Module]):
    """Takes the place of `module.forward`, which it keeps as `stock`."""

    def __init__(self, module: Module) -> None:
        self.module, self.stock = module, module.forward
        self._was_on_instance = "forward" in vars(module)

    @staticmethod
    def serves(module: nn.Module) -> bool:
        """Whether this patch applies to `module`."""
        return False

    def remove(self) -> None:
        del self.module.forward
        if self._was_on_instance:
            self.module.forward = self.stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        running = current_pass.get()
        return self.stock(*args, **kwargs) if running is None else self.run(running, *args, **kwargs)

    def run(self, running: ForwardPass, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


def is_unaltered(module: nn.Module) -> bool:
    """Whether calling it runs just its class's forward, or our patch of that."""
    forward = module.forward.stock if isinstance(module.forward, ForwardPatch) else module.forward
    is_replaced = getattr(forward, "__func__", None) is not type(module).forward
    return not (is_replaced or module._forward_hooks or module._forward_pre_hooks)
