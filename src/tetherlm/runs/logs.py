"""The JSON Lines logs. They grow by whole steps, and a resumed run cuts them back to its checkpoint."""

import json
import logging
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, Literal

from tetherlm import files
from tetherlm.runs import strict_json

logger = logging.getLogger(__name__)

LogName = Literal["samples", "evals", "metrics"]
# In the order of writing: whoever sees a step's metrics finds the rest of that step already there.
NAMES: tuple[LogName, ...] = ("samples", "evals", "metrics")
# Where a log ended: its size, and a checksum of its last bytes to notice an edit before that point.
Mark = dict[str, int]
_TAIL_BYTES = 4096


def log_path(folder: Path, name: LogName) -> Path:
    return folder / f"{name}.jsonl"


def parse_row(line: bytes) -> dict[str, Any] | None:
    """A log line's row, or None if the line is half written or is not a row."""
    try:
        row = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    return row if line.endswith(b"\n") and type(row) is dict and type(row.get("step")) is int else None


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[LogName, FileIO] = {}
        self._pending: dict[LogName, list[tuple[int, bytes]]] = {name: [] for name in NAMES}

    def append(self, name: LogName, rows: Iterable[Mapping[str, Any]]) -> None:
        self._pending[name] += [(row["step"], strict_json.encode(dict(row))) for row in rows]

    def commit(self, last_step: float = math.inf) -> None:
        """Write the pending rows up to `last_step`: all of them, or none, and then they stay pending."""
        sizes = {}
        later = {name: [row for row in rows if row[0] > last_step] for name, rows in self._pending.items()}
        try:
            for name, rows in self._pending.items():
                if content := b"".join(line for step, line in rows if step <= last_step):
                    file = self._file(name)
                    sizes[file] = file.seek(0, os.SEEK_END)
                    while content:  # A nearly full disk takes a part, and fails on the rest.
                        content = content[file.write(content) :]
        except BaseException:
            for file, size in sizes.items():
                with suppress(OSError):
                    file.truncate(size)
            raise
        self._pending = later

    def marks(self) -> dict[str, Mark]:
        """Force the logs to disk, and say where each ends."""
        marks: dict[str, Mark] = {}
        for name in NAMES:
            path = log_path(self._folder, name)
            if path.exists():
                files.sync(path)
                marks[name] = _mark(path, path.stat().st_size)
        return marks

    def rewind(self, marks: Mapping[str, Mark], step: int) -> None:
        """Put the logs back as they were at `marks`, which were taken after `step`."""
        for name in NAMES:
            path, mark = log_path(self._folder, name), marks.get(name)
            if mark is None:
                path.unlink(missing_ok=True)
            elif path.exists() and _mark(path, mark["bytes"]) == mark:
                os.truncate(path, mark["bytes"])
            elif mark["bytes"]:
                logger.warning(
                    "%s was edited or deleted after the checkpoint. What is left up to step %d is kept.",
                    path,
                    step,
                )
                _cut_after_step(path, step)
        self._file("metrics")
        self._file("samples")

    def close(self) -> None:
        while self._files:
            with suppress(OSError):  # Whatever a checkpoint counts on has been synced.
                self._files.popitem()[1].close()

    def _file(self, name: LogName) -> FileIO:
        if name not in self._files:
            self._files[name] = FileIO(log_path(self._folder, name), "a")
        return self._files[name]


def _mark(path: Path, size: int) -> Mark:
    with path.open("rb") as file:
        start = file.seek(max(0, size - _TAIL_BYTES))
        return {"bytes": size, "tail_crc32": zlib.crc32(file.read(size - start))}


def _cut_after_step(path: Path, step: int) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        position = end = 0
        for line in file:
            position += len(line)
            if (row := parse_row(line)) and row["step"] <= step:
                end = position
        file.truncate(end)
