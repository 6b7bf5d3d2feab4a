"""AdamW on float32 master weights, with its clipping and its part of a checkpoint."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tetherlm.distributed.world import World
from tetherlm.errors import RunError
from tetherlm.ops.autograd import GRADIENT_BUFFER
from tetherlm.trainer import state_files

_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamOptions(NamedTuple):
    """A `max_grad_norm` of 0 does not clip."""

    max_grad_norm: float = 1.0
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    # As in transformers, norms and biases do not decay; but an n-gram model's biases do.
    decays_vectors: bool = False


class Optimizer:
    """Backward passes add into float32 gradients. Each process keeps the moments of only some weights."""

    def __init__(
        self, weights: Mapping[str, Tensor], masters: dict[str, Tensor], world: World, adam: AdamOptions
    ) -> None:
        self.masters, self._world, self._max_grad_norm = masters, world, adam.max_grad_norm or math.inf
        sizes = [master.numel() for master in self.masters.values()]
        self.gradient = torch.zeros(sum(sizes), device=world.device)
        self._parts = self.gradient.split(sizes)
        self._rounded, self._hooks, self._weight_count = [], [], len(weights)
        for name, master in self.masters.items():
            weight = weights[name]
            weight.grad = None
            if master is not weight:
                master = self.masters[name] = master.to(world.device)
                self._rounded.append((weight, master))
                self._hooks.append(weight.register_post_accumulate_grad_hook(partial(_hand_over, master)))
        self.attach_gradient()
        self._trained = [weights[name] for name in masters]
        for weight, master in zip(self._trained, self.masters.values(), strict=True):
            setattr(weight, GRADIENT_BUFFER, master.grad)
        # None during an update, and after one that failed.
        self.steps: int | None = 0
        self._adam, self._state = _adam(list(self.masters.values()), world, adam)
        held = world.gather(lambda: [name for name, master in self.masters.items() if master in self._state])
        self._owners = {name: rank for rank, names in enumerate(held) for name in names}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for weight, master in zip(self._trained, self.masters.values(), strict=True):
            master.grad = None
            delattr(weight, GRADIENT_BUFFER)
        # A caller's model is left in float32, since rounding would hide most of a small update.
        if len(self._rounded) == self._weight_count:
            for weight, master in self._rounded:
                weight.data = master

    def attach_gradient(self) -> None:
        """Before each use, since a user's model.zero_grad() cuts the weights off from the buffer."""
        for master, part in zip(self.masters.values(), self._parts, strict=True):
            master.grad = part.view_as(master)

    def clip_gradient(self) -> float:
        """Sums the gradient over the processes and clips it. Returns its norm before clipping."""
        norm = self._summed_norm()
        if not math.isfinite(norm):
            self._fail(
                RunError(
                    f"The gradient has the norm {norm:.3g}, so the step was not taken. "
                    "If that happens again, start a new run with a lower learning rate or "
                    "--dtype float32."
                )
            )
        if norm > self._max_grad_norm:
            self.gradient.mul_(self._max_grad_norm / (norm + 1e-6))
        return norm

    def step(self, learning_rate: float) -> None:
        assert self.steps is not None
        done, self.steps = self.steps, None
        self.attach_gradient()
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        with self._world.exchanging():
            self._adam.step()
        self._round_into_model()
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()  # So that the step's time, and any error, are its own.
        self.steps = done + 1

    def writer(self, staging: Path) -> Callable[[Path], None]:
        """Every process calls this. In the first, the result writes the state into a folder."""
        tensors = {f"weight/{name}": master for name, master in self.masters.items()}
        for name, master in self.masters.items():
            for moment in _MOMENTS:
                own = self._state[master][moment] if master in self._state else None
                if (values := self._world.to_first(own, master, self._owners[name])) is not None:
                    tensors[f"{moment}/{name}"] = values
        return partial(state_files.write, tensors)

    @torch.no_grad()
    def load(self, folder: Path, steps: int) -> None:
        state_files.read_into(folder, self._own_tensors())
        for state in self._state.values():
            state["step"].fill_(steps)
        self._round_into_model()
        self.steps = steps

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor], steps: int) -> None:
        """For scoring an earlier model. The moments are not its own, so `load` must come before a step."""
        for name, master in self.masters.items():
            master.copy_(self._own_part(name, weights[name]))
        self._round_into_model()
        self.steps = steps

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def _own_tensors(self) -> dict[str, Tensor]:
        """What this process holds, by its name in a checkpoint."""
        tensors = {f"weight/{name}": master.detach() for name, master in self.masters.items()}
        held = {name: self._state[master] for name, master in self.masters.items() if master in self._state}
        return tensors | {
            f"{moment}/{name}": state[moment] for name, state in held.items() for moment in _MOMENTS
        }

    def _summed_norm(self) -> float:
        self._world.add_up(self.gradient)
        return torch.nn.utils.get_total_norm(self._parts).item()

    def _fail(self, error: RunError) -> None:
        self._world.fail_together(error)

    @torch.no_grad()
    def _round_into_model(self) -> None:
        if self._rounded:
            weights, masters = zip(*self._rounded, strict=True)
            torch._foreach_copy_(weights, masters)


def _adam(
    masters: list[Tensor], world: World, adam: AdamOptions
) -> tuple[Any, dict[Tensor, dict[str, Tensor]]]:
    """The optimizer, and this process's state, which is made now so that a lack of memory shows now."""
    options: dict[str, Any] = {"lr": 0.0, "betas": adam.betas, "eps": adam.epsilon, "fused": True}
    by_decay: dict[float, list[Tensor]] = defaultdict(list)
    for master in masters:
        by_decay[adam.weight_decay * (master.ndim > 1 or adam.decays_vectors)].append(master)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    optimizer: Any
    if world.size == 1:
        optimizer = local = torch.optim.AdamW(groups, **options)
    else:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, world.device_group, **options)
        local = optimizer.optim
    for master in (master for group in local.param_groups for master in group["params"]):
        moments = {moment: torch.zeros_like(master) for moment in _MOMENTS}
        local.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return optimizer, local.state


def _hand_over(master: Tensor, weight: Tensor) -> None:
    if master.grad is not None and weight.grad is not None:
        master.grad.add_(weight.grad)
    weight.grad = None
