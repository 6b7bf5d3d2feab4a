"""Prompt records: JSON in one array of bytes, with another that says where each record ends."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tetherlm.corpus.arrays import ArrayWriter, StoredArray, allocate
from tetherlm.corpus.manifest import BLOCK_ITEMS, Manifest
from tetherlm.corpus.store import Snapshot, Transaction
from tetherlm.corpus.views import Buffer, View, held_out_count
from tetherlm.errors import InputError

RUN_BYTES = 1 << 16
RUNS_PER_BUFFER = 256
LARGEST_BUFFER = 48 << 20
# Stands for a record's location when sizing runs: the real one would tie the order to the file's path.
_LOCATION_BYTES = 128
_WRITE_BYTES = 1 << 18
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def write_records(
    rows: Iterable[tuple[str, Mapping[str, Any]]], transaction: Transaction, manifest: Manifest
) -> bytes:
    """Store (location, record) pairs of JSON values. Returns a digest of the records alone."""
    data, ends = ArrayWriter(transaction, manifest, "records"), ArrayWriter(transaction, manifest, "ends")
    size = sum(manifest.arrays.get("records", []))
    digest = hashlib.sha256()
    pending = bytearray()
    pending_ends: list[int] = []

    def flush() -> None:
        data.write(np.frombuffer(bytes(pending), np.uint8))
        ends.write(np.array(pending_ends, np.uint64))
        pending.clear()
        pending_ends.clear()

    for location, record in rows:
        encoded = _to_json(record).encode(errors="surrogatepass")
        digest.update(encoded)
        manifest.record_bytes += len(encoded)
        entry = b"%b,%b," % (_to_json(location).encode(errors="surrogatepass"), encoded)
        pending += entry
        size += len(entry)
        pending_ends.append(size)
        if len(pending) >= _WRITE_BYTES:
            flush()
    flush()
    if not ends.count:
        raise InputError("the input holds no records. Check that it is not empty.")
    data.finish()
    ends.finish()
    manifest.documents += ends.count
    return digest.digest()


class Records(View[list[Any]]):
    """A view of a corpus's prompt records. Its batches are lists of dicts."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._data, self._ends = StoredArray(snapshot, "records"), StoredArray(snapshot, "ends")
        self._rows = range(len(self._ends))
        self._located = False
        mean_bytes = snapshot.manifest.record_bytes // len(self._ends) + _LOCATION_BYTES
        self.run_length = max(1, RUN_BYTES // mean_bytes)
        self.runs_per_buffer = RUNS_PER_BUFFER

    def __len__(self) -> int:
        return len(self._rows)

    def located(self) -> "Records":
        """Returns this view with items (row, location, record). Rows count from 0 in the whole corpus."""
        view = copy.copy(self)
        view._located = True
        return view

    def split(self, held_out: float) -> tuple["Records", "Records"]:
        """Returns a training view and a held-out view.

        Args:
            held_out: The share of the records to hold out, from 0 to 1. They are taken from the end.
        """
        cut = len(self) - held_out_count(len(self), held_out)
        head, tail = copy.copy(self), copy.copy(self)
        head._rows, tail._rows = self._rows[:cut], self._rows[cut:]
        return head, tail

    def in_order(self) -> Iterator[Any]:
        """Yields every record once, one at a time, in the order of the ingest."""
        rows = range(len(self))
        for first in range(0, len(self), BLOCK_ITEMS):
            spans = self._spans([rows[first : first + BLOCK_ITEMS]])
            megabytes = spans[:, 1] >> 20
            for piece in np.split(spans, np.flatnonzero(np.diff(megabytes)) + 1):
                start, stop = int(piece[0, 1]), int(piece[-1, 2])
                yield from self._parse(self._data.read(start, stop, np.uint8).data, piece - [0, start, start])

    def _spans(self, runs: list[range]) -> np.ndarray:
        """(row, first byte, end byte) for each record of these runs."""
        firsts = np.array([run.start for run in runs], np.int64) + self._rows.start
        lengths = np.array([len(run) for run in runs], np.int64)
        # Each run is read with the end before it, which is its start. Row 0 has none and starts at 0.
        slots = np.cumsum(lengths + 1) - lengths - 1
        ends = np.zeros(lengths.sum() + len(runs), np.int64)
        self._ends.read_into(
            ends,
            np.maximum(firsts - 1, 0).tolist(),
            (firsts + lengths).tolist(),
            (slots + (firsts == 0)).tolist(),
        )
        places = np.arange(lengths.sum()) + np.repeat(np.arange(len(runs)), lengths)
        return np.stack([places + np.repeat(firsts - slots, lengths), ends[places], ends[places + 1]], axis=1)

    def _load(self, runs: list[range]) -> Buffer[list[Any]]:
        spans = self._spans(runs)
        if (spans[:, 2] - spans[:, 1]).sum() > LARGEST_BUFFER:
            # Huge records stay in the store until their batch. The order is the same.
            return Buffer(spans.__getitem__, lambda wanted: self._parse(*self._fetch(wanted)))
        data, moved = self._fetch(spans)
        return Buffer(moved.__getitem__, partial(self._parse, data))

    def _gather(self, indices: np.ndarray) -> list[Any]:
        return self._parse(*self._fetch(self._spans([range(index, index + 1) for index in indices.tolist()])))

    def _join(self, batches: list[list[Any]]) -> list[Any]:
        return list(chain.from_iterable(batches))

    def _fetch(self, spans: np.ndarray) -> tuple[memoryview, np.ndarray]:
        """Those records' bytes, packed together, and their spans there."""
        rows, starts, stops = spans.T
        new_stops = np.cumsum(stops - starts)
        new_starts = new_stops - (stops - starts)
        # Neighbours are read as one range.
        opens, closes = starts != np.append(-1, stops[:-1]), stops != np.append(starts[1:], -1)
        data = allocate(int((stops - starts).sum()), np.dtype(np.uint8))
        self._data.read_into(data, starts[opens].tolist(), stops[closes].tolist(), new_starts[opens].tolist())
        return data.data, np.stack([rows, new_starts, new_stops], axis=1)

    def _parse(self, data: memoryview, spans: np.ndarray) -> list[Any]:
        rows, starts, stops = spans.T.tolist()
        entries = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
        # Each entry is `location,record,` so a whole batch parses as one array.
        values = json.loads(b"".join([b"[", *entries, b"0]"]))
        if self._located:
            return list(zip(rows, values[:-1:2], values[1::2], strict=True))
        return values[1::2]
