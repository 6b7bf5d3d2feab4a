"""Progress and messages on standard error: a bar in a terminal, and plain lines in a log or a notebook."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

from rich import progress as bars
from rich.console import Console

from tetherlm.text import visible

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_FRAMES = 0.1

# A user's function, which is called with each step's metrics.
Callback = Callable[[dict[str, Any]], object]


class Progress(Protocol):
    def __call__(self, stage: str, done: int = 0, total: int | None = None, note: str = "") -> None: ...


def no_progress(stage: str, done: int = 0, total: int | None = None, note: str = "") -> None:
    pass


class _Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(
            stderr=True, force_jupyter=False, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar: bars.Progress | None = None
        self._stage, self._shown_at = "", time.monotonic()
        self._starts: dict[str, tuple[float, int]] = {}
        if sys.stderr.isatty() and self._console.is_interactive:
            columns = (
                bars.TextColumn("{task.description}"),
                bars.BarColumn(20),
                bars.TextColumn("{task.fields[note]}", markup=False),
            )
            self._bar = bars.Progress(
                *columns, console=self._console, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._bar.start()

    def __call__(self, stage: str, done: int = 0, total: int | None = None, note: str = "") -> None:
        now, is_new = time.monotonic(), stage != self._stage
        if not done or stage not in self._starts:
            self._starts[stage] = now, done
        self._stage = stage
        pause = _SECONDS_BETWEEN_FRAMES if self._bar else _SECONDS_BETWEEN_LINES
        wanted = is_new if self._bar else bool(note) and done in (1, total)
        if not wanted and now - self._shown_at < pause:
            return
        self._shown_at = now
        text = "  ".join(filter(None, [_count(done, total), note, self._time_left(stage, done, total)]))
        if self._bar is None:
            self._console.print(f"{stage} {text}".rstrip())
            return
        if is_new:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(stage, total=total, note=text)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, note=text)

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        self._console.print(
            "Warning: " * warns + visible(record.getMessage()), style="yellow" if warns else None
        )

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        super().close()

    def _time_left(self, stage: str, done: int, total: int | None) -> str:
        started, first = self._starts[stage]
        if not total or not first < done < total:
            return ""
        seconds = (time.monotonic() - started) * (total - done) / (done - first)
        return f"{timedelta(seconds=round(seconds))} left"


def _count(done: int, total: int | None) -> str:
    if total is None:
        return f"{done:,}" if done else ""
    return f"{done:,}/{total:,}" if total < 10**7 else f"{done / total:.0%}"


@contextmanager
def display() -> Iterator[Progress]:
    """Only a job's first process shows anything. The `tetherlm` logger's level, if set, silences it."""
    logger = logging.getLogger("tetherlm")
    level, propagate, first = logger.level, logger.propagate, os.environ.get("RANK", "0") == "0"
    handler = _Display() if first else logging.NullHandler()
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield handler if isinstance(handler, _Display) and level <= logging.INFO else no_progress
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()
