"""Puts our forwards on a model, and holds those for whole layers and for recurrent ones."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tetherlm.models.forward.cpu_layers import Embedding, GatedMlp, Linear, Norm, fused_rotary
from tetherlm.models.forward.hook import ForwardPass, current_pass
from tetherlm.models.forward.patches import ForwardPatch
from tetherlm.models.forward.recurrent import as_mixer, cache_keyword
from tetherlm.models.forward.route import OptimizationFailed
from tetherlm.models.forward.trained_tokens import TrainedTokens
from tetherlm.models.io.adapters import without_peft
from tetherlm.ops.compiling import compiled


@contextmanager
def our_forwards(model: nn.Module) -> Iterator[None]:
    added = []
    for part in model.modules():
        kinds: list[type[ForwardPatch[Any]]] = [_Layer, _Recurrent, TrainedTokens]
        if "forward" not in vars(part):  # These stand for the class's forward, not for one that a user set.
            kinds += [Linear, Embedding, Norm, GatedMlp]
        if not isinstance(part.forward, ForwardPatch) and (
            kind := next((one for one in kinds if one.serves(part)), None)
        ):
            part.forward = patch = kind(part)
            added.append(patch)
    try:
        with (
            fused_rotary(without_peft(model).get_decoder())
            if next(model.parameters()).is_cpu
            else nullcontext()
        ):
            yield
    finally:
        for patch in added:
            patch.remove()


def remove_our_forwards(model: nn.Module) -> None:
    """For a deep copy, which has its own. Each refers back to its module, and so would keep it in memory."""
    for part in model.modules():
        if isinstance(part.forward, ForwardPatch):
            part.forward.remove()


class _Recurrent(ForwardPatch[nn.Module]):
    @staticmethod
    def serves(module: nn.Module) -> bool:
        return cache_keyword(module) is not None

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._keyword = str(cache_keyword(module))

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        running = current_pass.get()
        if running is None or running.layout is None:
            return self.stock(hidden_states, *args, **kwargs)
        return running.layout.mix(as_mixer(self.stock, self._keyword), hidden_states[0])[None]


class _Layer(ForwardPatch[nn.Module]):
    @staticmethod
    def serves(module: nn.Module) -> bool:
        return isinstance(module, GradientCheckpointingLayer)

    def run(self, running: ForwardPass, *args: Any, **kwargs: Any) -> Any:
        def forward(*args: Any) -> Any:
            if not running.compiled or self._was_on_instance:
                return self.stock(*args, **kwargs)
            try:
                return compiled(type(self.module).forward)(self.module, *args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                # Its attention may have run already, so only starting the whole pass again is safe.
                raise OptimizationFailed("compiled", error) from error

        def forward_again(*args: Any) -> Any:
            with running.running():  # Checkpointing calls this during backward, when the pass has ended.
                return forward(*args)

        if running.compiled and torch.is_grad_enabled() and not args[0].requires_grad:
            # Under an adapter the first layer's input is frozen, and would be compiled as a case of its own.
            args = (args[0].detach().requires_grad_(), *args[1:])
        if running.checkpointing and torch.is_grad_enabled():
            return checkpoint(forward_again, *args, use_reentrant=False, preserve_rng_state=False)
        return forward(*args)
