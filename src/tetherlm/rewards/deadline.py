"""A time limit on a call that runs in the caller's thread, leaving SIGALRM to the function itself."""

import ctypes
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Time for a function to clean up before it is interrupted again.
GRACE_SECONDS = 0.25
_TRIES_BEFORE_WARNING = 20


class Overdue(BaseException):
    """Not an `Exception`, so that a grader's `except Exception` lets it through."""


def call_within(seconds: float, call: Callable[[], Result]) -> Result:
    """Returns `call()`, or raises `Overdue`, also if the call caught the interruption and went on."""
    deadline = _Deadline(seconds)
    with deadline.signals(), deadline.watchdog():
        try:
            result = _guarded(call)
        except Exception as error:
            if deadline.interruptions:
                raise Overdue from error
            raise
    if deadline.interruptions:
        raise Overdue
    return result


def interrupt_thread(ident: int) -> None:
    """Raises `Overdue` in that thread, when it next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Overdue))


def _guarded(call: Callable[[], Result]) -> Result:
    """Only code beneath this frame is interrupted, never our own setting up and tidying."""
    return call()


def _guarded_frames(frame: FrameType | None) -> list[FrameType]:
    frames: list[FrameType] = []
    while frame is not None:
        if frame.f_code is _guarded.__code__:
            return [*frames, frame]
        frames.append(frame)
        frame = frame.f_back
    return []


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self.interruptions = 0
        self._seconds = min(seconds, 1e8)  # Timers overflow on much more.
        self._due = time.monotonic() + self._seconds
        self._thread = threading.get_ident()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._done = threading.Event()

    @contextmanager
    def signals(self) -> Iterator[None]:
        if not self._on_main_thread:
            yield
            return
        tracer, had_alarm = sys.gettrace(), signal.getitimer(signal.ITIMER_REAL)[0] > 0
        handler = signal.signal(signal.SIGVTALRM, self._interrupt)
        # A runaway regular expression or power keeps the GIL from the watchdog, but burns CPU time.
        tick = max(self._seconds / 10, 0.01)
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, tick, tick)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            # A last tick may be on its way to another thread, and by default it kills the process.
            signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)
            if not had_alarm:
                signal.alarm(0)  # An alarm that the function left set would go off during training.
            if self.interruptions:
                sys.settrace(tracer)

    @contextmanager
    def watchdog(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="reward-deadline", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            thread.join()

    def _watch(self) -> None:
        wait, tries = self._seconds, 0
        while not self._done.wait(wait):
            wait, tries = GRACE_SECONDS, tries + 1
            if self._on_main_thread:
                signal.pthread_kill(self._thread, signal.SIGVTALRM)
            elif _guarded_frames(sys._current_frames().get(self._thread)):
                # Signals reach only the main thread.
                self.interruptions += 1
                interrupt_thread(self._thread)
            if tries == _TRIES_BEFORE_WARNING:
                logger.warning(
                    "A reward is past reward_timeout, inside a call that cannot be interrupted. "
                    "Run such work with subprocess.run(..., timeout=...)."
                )

    def _interrupt(self, _signal: int, frame: FrameType | None) -> None:
        frames = _guarded_frames(frame)
        if not frames or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + GRACE_SECONDS
        self.interruptions += 1
        if self.interruptions > 1:
            # It caught the last one, as a retry loop with a bare `except:` does. So raise again, from a
            # trace function, on the first line of whichever handler catches this one.
            for caller in frames[:-1]:
                caller.f_trace = _raise_on_next_line
            sys.settrace(lambda *_: None)
        raise Overdue


def _raise_on_next_line(_frame: FrameType, event: str, _argument: Any) -> Any:
    if event == "line":
        raise Overdue
    return _raise_on_next_line
