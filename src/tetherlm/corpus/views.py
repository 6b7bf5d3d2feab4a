"""The base class of windows and records, which gives samples, partitions and shuffled batches."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, overload

import numpy as np

from tetherlm.corpus.shuffle import EpochOrder, Permutation
from tetherlm.errors import InputError

Batch = TypeVar("Batch")
_ORDER_CHUNK = 1 << 15  # Positions computed at once: enough to hide numpy's overhead, and still in cache.


def checked_int(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not isinstance(value, int | np.integer) or value < least or (most is not None and value > most):
        bounds = f"{least} or more" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} is {value!r}. It must be a whole number, {bounds}.")
    return int(value)


def held_out_count(size: int, fraction: float) -> int:
    if not isinstance(fraction, int | float | np.floating) or not 0 <= fraction <= 1:
        raise InputError(f"the share to hold out is {fraction!r}. It must be from 0 to 1, such as 0.1.")
    return round(size * fraction)


@dataclass
class Buffer(Generic[Batch]):
    """The examples that are in memory to be shuffled, numbered from 0."""

    locate: Callable[[np.ndarray], np.ndarray]  # From examples' numbers to their positions in the buffer.
    take: Callable[[np.ndarray], Batch]  # From those positions to a batch.


class View(ABC, Generic[Batch]):
    """A range of examples. They are read in runs of neighbours, and a buffer of runs is shuffled together."""

    run_length: int
    runs_per_buffer: int
    _cached_epoch: "_Epoch[Batch] | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached_epoch": None}  # A copy starts with no buffer.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _load(self, runs: list[range]) -> Buffer[Batch]: ...

    @abstractmethod
    def _gather(self, indices: np.ndarray) -> Batch:
        """Reads these examples from the store, without a buffer."""

    @abstractmethod
    def _join(self, batches: list[Batch]) -> Batch: ...

    def sample(self, count: int, seed: int = 0) -> Batch:
        """Returns a batch of distinct examples, drawn uniformly from the whole view.

        Args:
            count: The number of examples.
            seed: Chooses which examples.
        """
        count = checked_int("the sample's size", count, 0, len(self))
        order = Permutation(len(self), "sample", checked_int("seed", seed, -(2**63)))
        return self._gather(order.take(0, count))

    def partitions(self, count: int, seed: int = 0, epoch: int = 0) -> "Batches[Batch]":
        """Returns a shuffled epoch in parts whose sizes differ by 1 at most.

        Args:
            count: The number of parts.
            seed: With `epoch`, chooses the order.
            epoch: The epoch's number, from 0.
        """
        count = checked_int("the number of partitions", count, 1, max(1, len(self)))
        return Batches(self._epoch(seed, epoch), range(count), partial(_partition_span, len(self), count))

    def batches(
        self,
        batch_size: int,
        seed: int = 0,
        epoch: int = 0,
        start: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> "Batches[Batch]":
        """Returns one rank's batches of a shuffled epoch.

        Every rank gets the same number of batches, so a rank's last batch may be short or empty.

        Args:
            batch_size: The number of examples in each rank's batch.
            seed: With `epoch`, chooses the order.
            epoch: The epoch's number, from 0.
            start: To resume, the number of this epoch's examples that all ranks together have consumed.
            rank: This process's number, from 0.
            world_size: The number of processes that share the epoch.
        """
        batch_size = checked_int("batch_size", batch_size, 1)
        world_size = checked_int("world_size", world_size, 1)
        rank = checked_int("rank", rank, 0, world_size - 1)
        steps = range(checked_int("start", start, 0, len(self)), len(self), batch_size * world_size)
        return Batches(self._epoch(seed, epoch), steps, partial(_batch_span, len(self), batch_size, rank))

    def _epoch(self, seed: int, epoch: int) -> "_Epoch[Batch]":
        """The epoch is cached, so that calling `batches` at every step does not reload the buffer."""
        key = checked_int("seed", seed, -(2**63)), checked_int("epoch", epoch, 0)
        if self._cached_epoch is None or self._cached_epoch.key != key:
            # It gets a copy, since a reference cycle would keep the buffer until the next collection.
            self._cached_epoch = _Epoch(copy.copy(self), *key)
        return self._cached_epoch


def _partition_span(size: int, count: int, index: int) -> tuple[int, int]:
    return index * size // count, (index + 1) * size // count


def _batch_span(size: int, batch_size: int, rank: int, step_start: int) -> tuple[int, int]:
    start = step_start + rank * batch_size
    return min(start, size), min(start + batch_size, size)


class _Epoch(Generic[Batch]):
    """Reads spans of an epoch's order, keeping the buffer and the chunk of positions that it last used."""

    def __init__(self, view: View[Batch], seed: int, epoch: int) -> None:
        self._view = view
        self.key = seed, epoch
        self._order = EpochOrder(len(view), view.run_length, view.runs_per_buffer, *self.key)
        self._loaded: tuple[int, Buffer[Batch], Permutation] | None = None
        self._chunk = range(0)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Epoch, (self._view, *self.key)

    def read(self, start: int, stop: int) -> Batch:
        parts = []
        with self._lock:
            while start < stop:
                if start not in self._chunk:
                    self._move_to(start)
                assert self._loaded
                places = self._places[start - self._chunk.start : stop - self._chunk.start]
                parts.append(self._loaded[1].take(places))
                start += len(places)
        return parts[0] if len(parts) == 1 else self._view._join(parts)

    def _move_to(self, position: int) -> None:
        number = self._order.buffer_at(position)
        if self._loaded is None or self._loaded[0] != number:
            self._loaded, self._chunk = None, range(0)  # Two buffers are never held at once.
            self._loaded = number, self._view._load(self._order.runs(number)), self._order.within(number)
        _, buffer, within = self._loaded
        offset = position - self._order.start(number)
        self._places = buffer.locate(within.take(offset, min(offset + _ORDER_CHUNK, within.size)))
        self._chunk = range(position, position + len(self._places))


class Batches(Sequence[Batch]):
    """A sized, indexable sequence whose items are read on demand. Reading in order is fastest."""

    def __init__(self, epoch: _Epoch[Batch], steps: range, span: Callable[[int], tuple[int, int]]) -> None:
        self._epoch, self._steps, self._span = epoch, steps, span

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> "Batches[Batch]": ...

    def __getitem__(self, index: int | slice) -> "Batch | Batches[Batch]":
        if isinstance(index, slice):
            return Batches(self._epoch, self._steps[index], self._span)
        return self._epoch.read(*self._span(self._steps[index]))

    def __iter__(self) -> Iterator[Batch]:
        return (self._epoch.read(*self._span(step)) for step in self._steps)
