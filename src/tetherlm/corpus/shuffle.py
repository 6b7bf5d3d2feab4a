"""Shuffles without storing an order: the example at any position is computed from the seed and epoch."""

import hashlib
from bisect import bisect_right

import numpy as np

_ROUNDS = 6
_LARGEST_TABLE = 4096


def _random_bytes(count: int, key: tuple[int | str, ...]) -> bytes:
    # Not numpy's generators, whose streams may change between releases: a resumed run needs the same order.
    return hashlib.shake_128("/".join(map(str, key)).encode()).digest(count)


class Permutation:
    """A keyed permutation of range(size): a Feistel network on a near-square grid, with cycle walking."""

    def __init__(self, size: int, *key: int | str) -> None:
        self.size = size
        self._table = None
        if size <= _LARGEST_TABLE:  # A network on a few bits mixes poorly.
            self._table = np.frombuffer(_random_bytes(8 * size, key), "<u8").argsort(kind="stable")
        # 32-bit arithmetic is much faster, and its 16-bit hashes are even enough for 12-bit halves.
        width = 4 if size <= 1 << 24 else 8
        self._keys = np.frombuffer(_random_bytes(width * _ROUNDS, key), f"<u{width}")
        self._half = 4 * width
        self._multipliers = (
            (0x7FEB352D, 0x846CA68B) if width == 4 else (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
        )
        self._low_bits = size.bit_length() // 2
        self._rows = -(-size >> self._low_bits)

    def take(self, start: int, stop: int) -> np.ndarray:
        """The values at positions start:stop, as int64."""
        if self._table is not None:
            return self._table[start:stop]
        values = self._encrypt(np.arange(start, stop, dtype=self._keys.dtype))
        outside = np.flatnonzero(values >= self.size)
        while len(outside):
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= self.size]
        return values.astype(np.int64)

    def _encrypt(self, values: np.ndarray) -> np.ndarray:
        row, column = values >> self._low_bits, values & ((1 << self._low_bits) - 1)
        for row_key, column_key in self._keys.reshape(-1, 2):
            row += self._hash(column, row_key, self._rows)
            np.minimum(row, row - self._rows, out=row)  # Modulo the rows: a negative difference wraps high.
            column ^= self._hash(row, column_key, 1 << self._low_bits)
        row <<= self._low_bits
        row |= column
        return row

    def _hash(self, values: np.ndarray, key: np.unsignedinteger, bound: int) -> np.ndarray:
        mixed = values + key
        mixed *= self._multipliers[0]
        mixed ^= mixed >> self._half
        mixed *= self._multipliers[1]
        mixed >>= self._half
        mixed *= bound
        mixed >>= self._half
        return mixed


class EpochOrder:
    """Assigns runs of neighbouring examples to buffers at random, and shuffles each buffer.

    Buffers differ in size by one run at most. The last, short run joins a buffer chosen by the key.
    """

    def __init__(self, size: int, run: int, runs_per_buffer: int, seed: int, epoch: int) -> None:
        self._run, self._key = run, (seed, epoch)
        self._whole_runs, self._remainder = divmod(size, run)
        self._buffers = max(1, -(-self._whole_runs // runs_per_buffer))
        self._run_order = Permutation(self._whole_runs, "runs", *self._key)
        draw = int.from_bytes(_random_bytes(8, ("short", *self._key)), "little")
        self._last_run_in = draw % self._buffers

    def start(self, buffer: int) -> int:
        """The position in the epoch of this buffer's first example."""
        return self._first_run(buffer) * self._run + (self._remainder if buffer > self._last_run_in else 0)

    def buffer_at(self, position: int) -> int:
        return bisect_right(range(self._buffers), position, key=self.start) - 1

    def runs(self, buffer: int) -> list[range]:
        """The examples in a buffer, in the order in which `within` numbers them."""
        numbers = self._run_order.take(self._first_run(buffer), self._first_run(buffer + 1)).tolist()
        runs = [range(number * self._run, (number + 1) * self._run) for number in numbers]
        if buffer == self._last_run_in and self._remainder:
            runs.append(range(self._whole_runs * self._run, self._whole_runs * self._run + self._remainder))
        return runs

    def within(self, buffer: int) -> Permutation:
        return Permutation(self.start(buffer + 1) - self.start(buffer), "buffer", buffer, *self._key)

    def _first_run(self, buffer: int) -> int:
        return buffer * self._whole_runs // self._buffers
