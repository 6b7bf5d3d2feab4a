"""Our own sampler: continuous batching on the very weights that are trained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch

from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ngram import NgramModel
from tetherlm.progress import note_activity
from tetherlm.rollout.decoder import Decoder
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.plain import NgramRunner, StockRunner
from tetherlm.rollout.sampler import Grow, Rollout, Sampler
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

    def begin(self, params: SamplingParams, capacity: Capacity, grow: Grow | None = None) -> "EngineRollout":
        return EngineRollout(self, params, capacity, grow)

    def release(self) -> None:
        self._kept = None

    def runner(self, params: SamplingParams, capacity: Capacity) -> ModelRunner:
        model = self.model
        if not model.route.fast:
            return NgramRunner(model) if isinstance(model.stock, NgramModel) else StockRunner(model)
        if self._kept and model.route.graphs and self._kept.serves(params, capacity):
            return self._kept
        self.release()
        decoder = Decoder(model, params, capacity)
        self._kept = decoder if model.route.graphs else None
        return decoder


class EngineRollout(Rollout):
    """Generations start in the order in which they were submitted, as slots come free.

    One that needs a larger cache or other sampling settings is held, with all after it, until those before
    it have finished.
    """

    def __init__(self, engine: Engine, params: SamplingParams, capacity: Capacity, grow: Grow | None) -> None:
        self._engine, self._params, self._grow = engine, params, grow
        self._wanted = capacity._replace(completion_length=max(capacity.completion_length, params.max_length))
        self._held: list[Generation] = []
        self._start(params)

    def submit(self, prompt_ids: Sequence[int], key: int, params: SamplingParams | None = None) -> Generation:
        generation, wanted = Generation(tuple(prompt_ids), key, params or self._params), self._wanted
        prompt_length = max(len(one.prompt) for one in (*self._held, generation))
        length = max(one.sampling.max_length for one in (*self._held, generation))
        if self._grow and (prompt_length > wanted.prompt_length or length > wanted.completion_length):
            self._wanted = self._grow(prompt_length, length)
        if (
            self._held
            or self._wanted != self._capacity
            or not generation.sampling.chooses_like(self._current)
        ):
            self._held.append(generation)
        else:
            self._scheduler.add(generation)
        return generation

    @torch.no_grad()
    def collect(self) -> list[Generation] | None:
        if self._held and self._scheduler.is_idle:
            del self._runner  # Two caches may not fit.
            self._start(self._held[0].sampling)
        running = self._scheduler.running()
        if not running:
            return None
        self._runner.advance(running)
        note_activity(f"sampling {len(running)} completions, at token {len(running[0].generation.ids)}")
        return [slot.generation for slot in running if slot.generation.stop]

    def extend(self, generation: Generation, token_ids: Sequence[int]) -> None:
        generation.add_given(token_ids)

    def finish(self, generation: Generation, keep_cache: bool = False) -> None:
        self._scheduler.remove(generation, keep_cache)

    def _start(self, params: SamplingParams) -> None:
        """Makes an empty cache, and lets in the held generations that can be batched under `params`."""
        self._capacity = capacity = self._wanted
        self._current = replace(params, max_length=capacity.completion_length, stops=None)
        self._runner, self._scheduler = self._engine.runner(self._current, capacity), Scheduler(capacity)
        for generation in [one for one in self._held if one.sampling.chooses_like(params)]:
            self._held.remove(generation)
            self._scheduler.add(generation)
