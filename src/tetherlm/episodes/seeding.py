"""Makes users' code repeat its random numbers, though many threads share the global generators."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")


def seed_globals(key: int) -> None:
    random.seed(key % 2**32)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key % 2**32)


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds the global generators of `random`, NumPy and torch, and then puts them back as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_globals(key)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class Seeding:
    """Lets calls overlap, but gives a kind of call that draws from the global generators sole use of them.

    The first call of each kind runs alone and seeded, and shows whether that kind draws. If the generators
    move during a later one, that call is repeated alone, and so are all of its kind from then on.
    """

    def __init__(self) -> None:
        self.draws: dict[str, bool] = {}
        self._changed = threading.Condition()
        self._running, self._is_exclusive = 0, False

    def call(self, kind: str, key: int, steps: Sequence[Callable[[], T]], may_repeat: bool = True) -> T:
        """Runs the steps, as if seeded with `key`, `key + 1` and so on, and returns the last one's result.

        Without `may_repeat`, only the first call of a kind decides whether that kind is seeded.
        """
        while True:
            with self._turn(lambda: self.draws.get(kind, True)) as is_alone:
                drew = False
                for offset, step in enumerate(steps):
                    with seeded(key + offset) if is_alone else nullcontext():
                        before = _states()
                        result = step()
                        drew |= _states() != before
                drew &= is_alone or may_repeat
                with self._changed:
                    self.draws[kind] = self.draws.get(kind, False) or drew
            if is_alone or not drew:
                return result

    def alone(self, key: int, function: Callable[[], T]) -> T:
        with self._turn(lambda: True), seeded(key):
            return function()

    def unseeded(self, function: Callable[[], T]) -> T:
        """For code that gets no seed, such as a tool. It must not take a seeded call's numbers."""
        with self._turn(lambda: False):
            return function()

    @contextmanager
    def _turn(self, needs_all: Callable[[], bool]) -> Iterator[bool]:
        with self._changed:
            self._changed.wait_for(lambda: not (self._running and (self._is_exclusive or needs_all())))
            self._running += 1
            self._is_exclusive = is_exclusive = needs_all()
        try:
            yield is_exclusive
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


def _states() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
