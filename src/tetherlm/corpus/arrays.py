"""Arrays of unsigned integers, kept in checksummed blocks, each as narrow as its values allow."""

import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
from xxhash import xxh3_64_intdigest

from tetherlm.corpus.manifest import BLOCK_ITEMS, CHECKSUM_BYTES, Manifest, damaged
from tetherlm.corpus.store import Snapshot, Transaction

_DTYPES = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
_BLOCKS_PER_REQUEST = 64


def _checksum(payload: bytes | memoryview, generation: str, array: str, number: int) -> bytes:
    """It covers the block's address, so that a whole block in the wrong place fails too."""
    # zlib's CRC-32 would take a third of the time of reading long windows.
    seed = xxh3_64_intdigest(f"{generation}.{array}.{number}".encode())
    return xxh3_64_intdigest(payload, seed).to_bytes(CHECKSUM_BYTES, "little")


def allocate(count: int, dtype: np.dtype) -> np.ndarray:
    """`np.empty` outside the heap, where a freed buffer often stays resident beside the next one."""
    size = count * dtype.itemsize
    if size < 1 << 20:
        return np.empty(count, dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)


class ArrayWriter:
    """Appends values to an array. `finish` records their number in the manifest."""

    def __init__(self, transaction: Transaction, manifest: Manifest, array: str) -> None:
        self._transaction, self._manifest, self._array = transaction, manifest, array
        self._number = manifest.block_count(array)
        self._pending = np.empty(0, np.uint8)
        self.count = 0
        self.digest = hashlib.sha256()

    def write(self, values: np.ndarray) -> None:
        self.count += len(values)
        values = np.concatenate([self._pending, values])
        whole = len(values) - len(values) % BLOCK_ITEMS
        for start in range(0, whole, BLOCK_ITEMS):
            self._put(values[start : start + BLOCK_ITEMS])
        self._pending = values[whole:]

    def finish(self) -> None:
        if len(self._pending):
            self._put(self._pending)
        self._manifest.arrays.setdefault(self._array, []).append(self.count)

    def _put(self, values: np.ndarray) -> None:
        payload = values.astype(_DTYPES[np.min_scalar_type(values.max()).itemsize]).tobytes()
        self.digest.update(len(values).to_bytes(4, "little") + len(payload).to_bytes(4, "little"))
        self.digest.update(payload)
        checksum = _checksum(payload, self._manifest.generation, self._array, self._number)
        self._transaction.put(self._array, self._number, payload + checksum)
        self._number += 1


class StoredArray:
    def __init__(self, snapshot: Snapshot, array: str) -> None:
        self._snapshot, self._array = snapshot, array
        extents = snapshot.manifest.arrays[array]
        self._first_items = [0, *accumulate(extents)]
        self._first_blocks = [0, *accumulate(-(-items // BLOCK_ITEMS) for items in extents)]

    def __len__(self) -> int:
        return self._first_items[-1]

    def read(self, start: int, stop: int, dtype: np.dtype | type) -> np.ndarray:
        values = np.empty(stop - start, dtype)
        self.read_into(values, [start], [stop], [0])
        return values

    def read_into(
        self, out: np.ndarray, starts: Sequence[int], stops: Sequence[int], targets: Sequence[int]
    ) -> None:
        """Copy each range `starts[i]:stops[i]` to `out[targets[i]:]`, fetching no block twice."""
        copies: dict[int, list[tuple[int, int, int]]] = {}
        for start, stop, target in zip(starts, stops, targets, strict=True):
            while start < stop:
                extent = bisect_right(self._first_items, start) - 1
                block, offset = divmod(start - self._first_items[extent], BLOCK_ITEMS)
                count = min(stop - start, BLOCK_ITEMS - offset, self._first_items[extent + 1] - start)
                copies.setdefault(self._first_blocks[extent] + block, []).append((offset, count, target))
                start += count
                target += count
        for number, values in self._blocks(sorted(copies)):
            for offset, count, target in copies[number]:
                out[target : target + count] = values[offset : offset + count]

    def verify(self) -> int:
        """Read every block, and return how many there are."""
        return sum(1 for _ in self._blocks(range(self._first_blocks[-1])))

    def _blocks(self, numbers: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        for first in range(0, len(numbers), _BLOCKS_PER_REQUEST):
            wanted = numbers[first : first + _BLOCKS_PER_REQUEST]
            for number, block in zip(wanted, self._snapshot.get(self._array, wanted), strict=True):
                yield number, self._decode(number, block)

    def _decode(self, number: int, block: bytes) -> np.ndarray:
        extent = bisect_right(self._first_blocks, number) - 1
        start = self._first_items[extent] + (number - self._first_blocks[extent]) * BLOCK_ITEMS
        count = min(BLOCK_ITEMS, self._first_items[extent + 1] - start)
        payload = memoryview(block)[:-CHECKSUM_BYTES]
        dtype = _DTYPES.get(len(payload) // count)
        expected = _checksum(payload, self._snapshot.manifest.generation, self._array, number)
        if dtype is None or block[-CHECKSUM_BYTES:] != expected:
            raise damaged(
                f"block {number} of the {self._array} in {self._snapshot.name}", "fails its checksum"
            )
        return np.frombuffer(payload, dtype, count)
