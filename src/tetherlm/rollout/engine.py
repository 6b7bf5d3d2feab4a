"""Our own sampler: continuous batching on the very weights that are trained."""

from collections.abc import Sequence
from typing import Protocol

import torch

from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ngram import NgramModel
from tetherlm.rollout.decoder import Decoder
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.plain import NgramRunner, StockRunner
from tetherlm.rollout.sampler import Rollout, Sampler
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity, Scheduler, Slot


class ModelRunner(Protocol):
    def advance(self, running: list[Slot]) -> None:
        """Samples at least one more token for at least one of these."""


class Engine(Sampler):
    """A rollout's cache is freed with it, except that CUDA graphs, which hold addresses, keep theirs."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._kept: Decoder | None = None

    def begin(self, params: SamplingParams, capacity: Capacity) -> "EngineRollout":
        return EngineRollout(self._runner(params, capacity), params, capacity)

    def release(self) -> None:
        self._kept = None

    def _runner(self, params: SamplingParams, capacity: Capacity) -> ModelRunner:
        model = self.model
        if not model.route.fast:
            return NgramRunner(model) if isinstance(model.stock, NgramModel) else StockRunner(model)
        if self._kept and model.route.graphs and self._kept.serves(params, capacity):
            return self._kept
        self.release()
        decoder = Decoder(model, params, capacity)
        self._kept = decoder if model.route.graphs else None
        return decoder

    new = begin


class EngineRollout(Rollout):
    """Generations start in the order in which they were submitted, as slots come free."""

    def __init__(self, runner: ModelRunner, params: SamplingParams, capacity: Capacity) -> None:
        self._runner, self._params, self._scheduler = runner, params, Scheduler(capacity)

    def submit(self, prompt_ids: Sequence[int], key: int) -> Generation:
        generation = Generation(tuple(prompt_ids), key, self._params)
        self._scheduler.add(generation)
        return generation

    @torch.no_grad()
    def collect(self) -> list[Generation] | None:
        running = self._scheduler.running()
        if not running:
            return None
        self._runner.advance(running)
        return [slot.generation for slot in running if slot.generation.stop]

    def extend(self, generation: Generation, token_ids: Sequence[int]) -> None:
        generation.add_given(token_ids)

    def finish(self, generation: Generation) -> None:
        self._scheduler.remove(generation)

    start, advance = submit, collect


Engines = Engine
