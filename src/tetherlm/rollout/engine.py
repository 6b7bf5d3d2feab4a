"""The rollout engine: episodes in slots, each at its own position. It knows no text and no reward."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ngram import NgramModel
from tetherlm.rollout.decoder import Decoder
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.plain import NgramRunner, StockRunner
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity, Scheduler, Slot


class Runner(Protocol):
    def advance(self, running: list[Slot]) -> None:
        """Samples at least one more token for at least one of these."""


class Engine:
    """Serves one rollout, while the weights stay as they are. Batching changes no episode's samples."""

    def __init__(self, runner: Runner, sampling: SamplingParams, capacity: Capacity) -> None:
        self._runner, self._sampling, self._scheduler = runner, sampling, Scheduler(capacity)

    def start(self, prompt: Sequence[int], key: int) -> Generation:
        """Episodes begin in the order given, as slots come free."""
        live = Generation(tuple(prompt), key, self._sampling)
        self._scheduler.add(live)
        return live

    def extend(self, live: Generation, tokens: Sequence[int]) -> None:
        """Adds `tokens` to an episode that has stopped, and samples on if there is room for more."""
        live.add_given(tokens)

    def finish(self, live: Generation) -> None:
        """Frees the slot of an episode that has stopped."""
        self._scheduler.remove(live)

    @torch.no_grad()
    def advance(self) -> list[Generation] | None:
        """Takes a step, and returns the episodes that stopped in it. None means that none could run."""
        running = self._scheduler.running()
        if not running:
            return None
        self._runner.advance(running)
        return [slot.live for slot in running if slot.live.stop]

    def complete(self, prompts: Iterable[tuple[Sequence[int], int]]) -> list[Generation]:
        """One turn for each prompt and key."""
        episodes = [self.start(prompt, key) for prompt, key in prompts]
        while (stopped := self.advance()) is not None:
            for live in stopped:
                self.finish(live)
        return episodes


class Engines:
    """Makes an engine for each rollout. CUDA graphs hold addresses, so with them the cache is kept."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._kept: Decoder | None = None

    def new(self, sampling: SamplingParams, capacity: Capacity) -> Engine:
        model = self.model
        if not model.route.fast:
            plain = NgramRunner if isinstance(model.stock, NgramModel) else StockRunner
            return Engine(plain(model), sampling, capacity)
        if self._kept and model.route.graphs and self._kept.serves(sampling, capacity):
            return Engine(self._kept, sampling, capacity)
        self.release()
        decoder = Decoder(model, sampling, capacity)
        self._kept = decoder if model.route.graphs else None
        return Engine(decoder, sampling, capacity)

    def release(self) -> None:
        """Frees the cache and the captured graphs."""
        self._kept = None
