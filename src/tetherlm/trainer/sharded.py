"""Training with the weights, gradients and optimizer state divided among the processes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from tetherlm.distributed import sharding
from tetherlm.distributed.world import World
from tetherlm.errors import RunError
from tetherlm.models.forward.check import PROBE_TILE, probe_episodes
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.io.architecture import precisions
from tetherlm.models.io.loaders import shallow_copy
from tetherlm.models.io.saving import AuxiliaryFiles, saved_weights
from tetherlm.trainer import state_files
from tetherlm.trainer.optimizer import AdamOptions, Optimizer

T = TypeVar("T")


class ShardedModel(LanguageModel):
    """A copy of `whole`, with `masters`, or else `stored`, in place of its weights of the same names.

    With `takes_weights`, `whole` is left hollow, and has weights again only inside `gathered_weights`.
    """

    def __init__(
        self,
        whole: LanguageModel,
        masters: dict[str, Tensor],
        stored: Mapping[str, Tensor],
        world: World,
        takes_weights: bool,
    ) -> None:
        super().__init__(shallow_copy(whole.module), whole.route)
        self._routes, self.unsharded, self._world = whole._routes, whole.module, world
        self._precisions = precisions(whole.stock, whole.dtype)
        originals = dict(whole.module.named_parameters())
        names: dict[nn.Parameter, str] = {weight: name for name, weight in self.module.named_parameters()}

        def prepare(weight: nn.Parameter) -> None:
            if (name := names.pop(weight, None)) is None:
                return
            weight.requires_grad_(name in masters)
            if name in masters:
                weight.data = masters.pop(name).detach().to(world.device, torch.float32, copy=True)
            elif name in stored:
                weight.data = stored[name].to(world.device, weight.dtype, copy=True)
            if takes_weights:
                originals[name].data = originals[name].new_empty(0)

        kept = [weight for weight in names if weight.dtype != self.dtype]
        self._root = sharding.shard(self.module, self.layers, world, self.dtype, kept, prepare)
        self._turns = {learns: world.add_pass(partial(self._idle_pass, learns)) for learns in (False, True)}
        self._is_idling = False
        with world.exchanging():
            self._idle_pass(False)  # FSDP2 settles the weights' memory in its first pass.
        self.reshard()
        self.weights: dict[str, Tensor] = dict(self.module.named_parameters())

    @property
    def batches_episodes(self) -> bool:
        """The plain path calls the model once a length, and all processes must call it equally often."""
        return self.route.fast or not self.layers

    def run(self, work: Callable[[], T]) -> T:
        if not self._is_idling:
            self._world.take_turn(self._turns[torch.is_grad_enabled()])
        return self._root(work)

    def reshard(self) -> None:
        """Lets go of the weights that a pass without a backward left gathered."""
        self._root.reshard()  # type: ignore[operator]

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """Gathers the weights into the whole model, in the compute precision. All processes call this."""
        self.reshard()
        originals = dict(self.unsharded.named_parameters())
        try:
            with self._world.exchanging():
                for name, weight in originals.items():
                    weight.data = sharding.gathered(self.weights[name], self._precisions[weight])
            yield
        finally:
            for weight in originals.values():
                weight.data = weight.new_empty(0)

    def full_tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        self.reshard()
        divided, hollow = self.module.state_dict(), self.unsharded.state_dict()
        with self._world.exchanging():
            return {name: sharding.gathered(divided[name], hollow[name].dtype) for name in names}

    def to_save(
        self, files: AuxiliaryFiles, masters: Mapping[str, Tensor]
    ) -> tuple[nn.Module, Mapping[str, Tensor]]:
        """All processes call this. The first gets the weights, on the host."""
        found: dict[str, Tensor] = {}
        with self._world.exchanging():
            for name in saved_weights(self.unsharded, files):
                values = sharding.gathered(self.weights[name], self.weights[name].dtype)
                found |= {} if self._world.rank else {name: values.cpu()}
        return self.unsharded, found

    def _idle_pass(self, learns: bool) -> None:
        self._is_idling = True
        try:
            with torch.set_grad_enabled(learns):
                logps = self.score(probe_episodes(self, [[2, 2]]), 1.0, PROBE_TILE).logps
                if learns:
                    (logps.sum() * 0).backward()
        finally:
            self._is_idling = False


class ShardedOptimizer(Optimizer):
    """The optimizer of a single process, on this process's part of each weight."""

    def __init__(self, model: ShardedModel, world: World, adam: AdamOptions) -> None:
        self._model, self._all = model, world
        self._divided = {name: weight for name, weight in model.weights.items() if weight.requires_grad}
        parts: dict[str, Tensor] = {
            name: nn.Parameter(sharding.local_part(weight.detach())) for name, weight in self._divided.items()
        }
        super().__init__(parts, parts, World(world.device), adam)

    def attach_gradient(self) -> None:
        super().attach_gradient()
        for name, weight in self._divided.items():  # FSDP2 adds into a gradient that is there.
            weight.grad = sharding.like(weight, self.masters[name].grad)  # type: ignore[arg-type]

    def step(self, learning_rate: float) -> None:
        self._model.reshard()
        super().step(learning_rate)

    def writer(self, staging: Path) -> Callable[[Path], None]:
        """Each process writes its own parts into `staging` now. The result only moves them."""
        state_files.write_shards(self._own_tensors(), staging, self._all)

        def move(folder: Path) -> None:
            for file in staging.iterdir():
                file.rename(folder / file.name)
            staging.rmdir()

        return move

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return sharding.part_of(self._divided[name], whole)

    def _own_tensors(self) -> dict[str, Tensor]:
        tensors: Mapping[str, Tensor] = super()._own_tensors()
        return {key: sharding.like(self._divided[key.partition("/")[2]], own) for key, own in tensors.items()}

    def _summed_norm(self) -> float:
        parts = dict(zip(self._divided.values(), self._parts, strict=True))
        whole = [part for weight, part in parts.items() if sharding.local_part(weight) is weight]
        for part in whole:
            self._all.add_up(part)
        # Every process has all of those, and they must count once.
        norms = (torch.nn.utils.get_total_norm(some).item() for some in (self._parts, whole))
        own = next(norms) ** 2 - next(norms) ** 2 * bool(self._all.rank)
        return math.sqrt(max(sum(self._all.gather(lambda: own, interruptible=False)), 0.0))

    def _fail(self, error: RunError) -> None:
        self._all.fail_together(error)
