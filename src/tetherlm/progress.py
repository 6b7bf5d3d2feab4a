"""Progress and messages on standard error: a bar in a terminal, and plain lines in a log or a notebook."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol

from rich import progress as bars
from rich.console import Console

from tetherlm.text import visible

_SECONDS_BETWEEN_LINES = 5
_SECONDS_BETWEEN_FRAMES = 0.1
# After so long without news, a log or a bar says what the job is doing.
_SILENT_SECONDS = {"log": 20.0, "bar": 2.0}
_activity = ""

# A user's function, which is called with each step's metrics.
Callback = Callable[[dict[str, Any]], object]


class Progress(Protocol):
    def __call__(self, stage: str, done: int = 0, total: int | None = None, note: str = "") -> None: ...


def no_progress(stage: str, done: int = 0, total: int | None = None, note: str = "") -> None:
    pass


def note_activity(activity: str) -> None:
    """Says what is being done within a step. It is shown only if the step takes long."""
    global _activity
    _activity = activity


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
        self._text, self._called_at, self._ended = "", self._shown_at, threading.Event()
        self._heartbeat = threading.Thread(target=self._break_silences, daemon=True)
        self._heartbeat.start()

    def __call__(self, stage: str, done: int = 0, total: int | None = None, note: str = "") -> None:
        now, is_new = time.monotonic(), stage != self._stage
        if not done or stage not in self._starts:
            self._starts[stage] = now, done
        self._stage, self._called_at = stage, now
        note_activity("")
        parts = _count(done, total), note, self._time_left(stage, done, total)
        self._text = text = "  ".join(filter(None, parts))
        pause = _SECONDS_BETWEEN_FRAMES if self._bar else _SECONDS_BETWEEN_LINES
        wanted = is_new if self._bar else bool(note) and done in (1, total)
        if not wanted and now - self._shown_at < pause:
            return
        self._shown_at = now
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
        self._ended.set()
        self._heartbeat.join()
        if self._bar:
            self._bar.stop()
        super().close()

    def _break_silences(self) -> None:
        longest = _SILENT_SECONDS["bar" if self._bar else "log"]
        while not self._ended.wait(longest / 4):
            now = time.monotonic()
            if not self._stage or now - self._shown_at < longest:
                continue
            self._shown_at = now
            news = ": ".join(filter(None, [f"{now - self._called_at:,.0f} s since then", _activity]))
            if self._bar is None:
                self._console.print(f"{self._stage} {self._text}".rstrip(), f"({news})")
                continue
            with suppress(LookupError):  # The job may just have moved on to another stage.
                self._bar.update(self._bar.task_ids[0], note=f"{self._text}  ({news})")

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
