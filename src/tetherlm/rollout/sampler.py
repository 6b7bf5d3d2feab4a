"""What training asks of a sampler. It deals in token ids, and knows no text and no reward."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity


class Sampler(Protocol):
    def begin(self, params: SamplingParams, capacity: Capacity) -> "Rollout":
        """Takes the model's current weights, which stay as they are for the rollout."""

    def release(self) -> None:
        """Frees what it keeps from one rollout to the next."""


class Rollout(Protocol):
    """Generations that are sampled side by side. How they are batched changes none of their tokens."""

    def submit(self, prompt_ids: Sequence[int], key: int) -> Generation:
        """Queues a prompt. `key` seeds its random numbers."""

    def collect(self) -> list[Generation] | None:
        """Samples on, and returns the generations that stopped meanwhile. None means that none could run."""

    def extend(self, generation: Generation, token_ids: Sequence[int]) -> None:
        """Appends tokens, such as a tool's result, to a generation that has stopped. It then goes on."""

    def finish(self, generation: Generation) -> None:
        """Frees the place of a generation that has stopped."""

    def complete(self, requests: Iterable[tuple[Sequence[int], int]]) -> list[Generation]:
        """One turn for each prompt and key."""
        generations = [self.submit(prompt_ids, key) for prompt_ids, key in requests]
        while (stopped := self.collect()) is not None:
            for generation in stopped:
                self.finish(generation)
        return generations
