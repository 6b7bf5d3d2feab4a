"""What training asks of a sampler. It deals in token ids, and knows no text and no reward."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

# Plans memory for a prompt and a completion of these lengths. It raises `InputError` if they cannot fit.
Grow = Callable[[int, int], Capacity]


class Sampler(Protocol):
    def begin(self, params: SamplingParams, capacity: Capacity, grow: Grow | None = None) -> "Rollout":
        """Takes the model's current weights, which stay as they are for the rollout.

        Without `grow`, all that is submitted must fit `capacity`.
        """

    def release(self) -> None:
        """Frees what it keeps from one rollout to the next."""


class Rollout(Protocol):
    """Generations that are sampled side by side. How they are batched changes none of their tokens."""

    def submit(self, prompt_ids: Sequence[int], key: int, params: SamplingParams | None = None) -> Generation:
        """Queues a prompt. `key` seeds its random numbers, and `params` replace the rollout's own."""

    def collect(self) -> list[Generation] | None:
        """Samples on, and returns the generations that stopped meanwhile. None means that none could run."""

    def extend(self, generation: Generation, token_ids: Sequence[int]) -> None:
        """Appends tokens, such as a tool's result, to a generation that has stopped. It then goes on."""

    def finish(self, generation: Generation, keep_cache: bool = False) -> None:
        """Frees the slot of a generation that has stopped.

        With `keep_cache`, a later prompt that starts with all its tokens need not compute them again. That
        prompt's generation may then hold the prompt's end among its own `ids`, so read only its `turn`.
        """

    def complete(self, requests: Iterable[tuple[Sequence[int], int]]) -> list[Generation]:
        """One turn for each prompt and key."""
        generations = [self.submit(prompt_ids, key) for prompt_ids, key in requests]
        while (stopped := self.collect()) is not None:
            for generation in stopped:
                self.finish(generation)
        return generations
