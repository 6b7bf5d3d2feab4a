"""Calls a user's plain or async function within a time limit, while the model goes on decoding."""

import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from tetherlm.rewards.event_loop import submit

T = TypeVar("T")

_Call = tuple[Callable[[], object], Future[object]]


class TimedOut(Exception):
    pass


class Worker:
    """One thread for all of an environment's plain calls, since some objects work only on their own thread.

    A call that hangs cannot be stopped. It keeps its thread, and later calls get a new one.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, threading.TIMEOUT_MAX)
        self._idle: SimpleQueue[_Call | None] | None = None

    def call(self, function: Callable[[], object]) -> object:
        deadline = time.monotonic() + self._seconds
        result = function() if inspect.iscoroutinefunction(function) else self._on_thread(function, deadline)
        return self._result(submit(_awaited(result)), deadline) if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._idle:
            self._idle.put(None)
            self._idle = None

    def _on_thread(self, function: Callable[[], object], deadline: float) -> object:
        calls, self._idle = self._idle, None
        if calls is None:
            calls = SimpleQueue()
            in_background(partial(_serve, calls))
        future: Future[object] = Future()
        calls.put((function, future))
        try:
            return self._result(future, deadline)
        finally:
            if future.done() and not future.cancelled():
                self._idle = calls
            else:
                calls.put(None)

    def _result(self, future: Future[object], deadline: float) -> object:
        try:
            if not wait([future], max(0, deadline - time.monotonic())).done:
                raise TimedOut(f"Timed out after {self._seconds:g} s.")
            return future.result()
        finally:
            future.cancel()


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread that, unlike a pool's, does not keep the process from ending."""
    future: Future[T] = Future()
    threading.Thread(target=_fill, args=(work, future), name="tetherlm-tool", daemon=True).start()
    return future


def _serve(calls: SimpleQueue[_Call | None]) -> None:
    while call := calls.get():
        _fill(*call)


def _fill(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


async def _awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable
