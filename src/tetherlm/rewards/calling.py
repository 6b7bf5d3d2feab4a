"""Calls users' plain and async functions within a time limit.

`call_here` runs a function in this thread, and a `Worker` on another. Async code runs on the process's one
event loop, through `submit` or `await_all`, since clients and semaphores bind to the first loop they meet.
"""

import asyncio
import ctypes
import inspect
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from queue import SimpleQueue
from types import FrameType
from typing import Any, TypeVar

from tetherlm.rewards.failure import USER_ERRORS, TimedOut

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The time that a function gets to clean up before it is interrupted again.
_GRACE_SECONDS = 0.25
# Timers overflow on much more.
_LONGEST_SECONDS = 1e8


def call_here(function: Callable[[], T], seconds: float) -> T:
    """Returns `function()`, or interrupts it and raises `TimedOut`, even if it catches that and returns."""
    seconds = min(seconds, _LONGEST_SECONDS)
    thread, own_frame, done = threading.current_thread(), sys._getframe(), threading.Event()
    due, interrupted = time.monotonic() + seconds, False

    def on_signal(_signal: int, frame: FrameType | None) -> None:
        nonlocal due, interrupted
        if time.monotonic() < due:
            return
        if interrupted:
            # It caught the last one, as a retry loop with a bare `except:` does. So raise in the handler too.
            for caller, _ in takewhile(lambda entry: entry[0] is not own_frame, traceback.walk_stack(frame)):
                caller.f_trace = _raise_on_next_line
            cleanup.callback(sys.settrace, sys.gettrace())
            sys.settrace(lambda *_: None)
        due, interrupted = time.monotonic() + _GRACE_SECONDS, True
        raise TimedOut

    def watch() -> None:
        nonlocal interrupted
        tries = 0
        while not done.wait(_GRACE_SECONDS if tries else seconds) and due < math.inf:
            if thread is threading.main_thread():
                signal.pthread_kill(thread.ident or 0, signal.SIGVTALRM)
            else:  # Signals reach only the main thread.
                interrupted = True
                _interrupt(thread)
            tries += 1
            if tries == 20:
                logger.warning(
                    "A reward is past reward_timeout, inside a call that cannot be interrupted. "
                    "Run such work with subprocess.run(..., timeout=...)."
                )

    with ExitStack() as cleanup:
        try:
            if thread is threading.main_thread():
                _handle_ticks(on_signal, max(seconds / 10, 0.01), cleanup)
            cleanup.callback(in_background(watch).result)
            cleanup.callback(done.set)
            result = function()
        except Exception as error:
            if interrupted:
                raise TimedOut from error
            raise
        finally:
            due = math.inf
    if interrupted:
        raise TimedOut
    return result


def _handle_ticks(handler: Callable[[int, FrameType | None], None], tick: float, cleanup: ExitStack) -> None:
    """Calls `handler` on SIGVTALRM until `cleanup` closes, which leaves SIGALRM to the user's function."""
    if not signal.getitimer(signal.ITIMER_REAL)[0]:
        cleanup.callback(signal.alarm, 0)  # An alarm that the function left set would go off during training.
    # A last tick may be on its way to another thread, and by default it kills the process.
    previous = signal.signal(signal.SIGVTALRM, handler) or signal.SIG_IGN
    cleanup.callback(signal.signal, signal.SIGVTALRM, previous)
    # A runaway regular expression keeps the GIL from the watching thread, but this timer counts its CPU time.
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, tick, tick)
    cleanup.callback(signal.setitimer, signal.ITIMER_VIRTUAL, *timer)


def _raise_on_next_line(_frame: FrameType, event: str, _argument: object) -> Any:
    if event == "line":
        raise TimedOut
    return _raise_on_next_line


def _interrupt(thread: threading.Thread) -> None:
    """Raises `TimedOut` in that thread, when it next runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut))


def in_background(function: Callable[[], T]) -> Future[T]:
    """Starts it on a new thread, which unlike a pool's does not keep the process from ending."""
    future: Future[T] = Future()
    threading.Thread(target=fill_future, args=(future, function), name="tetherlm-call", daemon=True).start()
    return future


def fill_future(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class Worker:
    """Makes plain calls on one thread of its own, since some objects work only on the thread that made them.

    A plain call that times out cannot be stopped. It keeps the thread, and later calls get a new one.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, _LONGEST_SECONDS)
        self._idle_thread: SimpleQueue[Callable[[], None] | None] | None = None

    def call(self, function: Callable[[], object]) -> object:
        """Returns the result of a plain or async function, or raises its exception or `TimedOut`."""
        due = time.monotonic() + self._seconds
        result = function() if inspect.iscoroutinefunction(function) else self._on_thread(function, due)
        return self._result(submit(result), due) if inspect.isawaitable(result) else result

    def close(self) -> None:
        if self._idle_thread:
            self._idle_thread.put(None)
            self._idle_thread = None

    def _on_thread(self, function: Callable[[], object], due: float) -> object:
        calls, self._idle_thread = self._idle_thread, None
        if calls is None:
            calls = SimpleQueue()
            in_background(partial(_serve, calls))
        future: Future[object] = Future()
        calls.put(partial(fill_future, future, function))
        try:
            return self._result(future, due)
        finally:
            if future.done() and not future.cancelled():
                self._idle_thread = calls
            else:
                calls.put(None)

    def _result(self, future: Future[object], due: float) -> object:
        try:
            if not wait([future], max(0, due - time.monotonic())).done:
                raise TimedOut(f"Timed out after {self._seconds:g} s.")
            return future.result()
        finally:
            future.cancel()


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()


def submit(awaitable: Awaitable[T]) -> Future[T]:
    """Starts it on the event loop, from any thread. Cancel the future if you stop waiting for it."""

    async def awaited() -> T:
        return await awaitable

    return _unblocked_loop().submit(awaited())


def await_all(awaitables: Sequence[Awaitable[object]], seconds: float) -> list[object]:
    """Awaits them side by side, and returns for each its result, its exception or `TimedOut`."""
    loop = _unblocked_loop()
    # On the main thread they can use signals, and be interrupted by one. A notebook's own loop rules it out.
    may_run_here = threading.current_thread() is threading.main_thread() and not asyncio._get_running_loop()
    if may_run_here and loop.running.acquire(blocking=False):
        try:
            return _await_here(loop.loop, awaitables, seconds)
        finally:
            loop.running.release()
    futures = [loop.submit(_outcome(awaitable)) for awaitable in awaitables]
    try:
        done, _ = wait(futures, min(seconds, _LONGEST_SECONDS))
        return [future.result() if future in done else TimedOut() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _await_here(
    loop: asyncio.AbstractEventLoop, awaitables: Sequence[Awaitable[object]], seconds: float
) -> list[object]:
    def run(tasks: list[asyncio.Task[object]], seconds: float) -> None:
        waiting = asyncio.wait(tasks, timeout=seconds)
        with suppress(TimedOut):  # asyncio's own timeout cannot fire while a coroutine blocks the loop.
            call_here(partial(loop.run_until_complete, waiting), seconds + _GRACE_SECONDS)

    tasks = [loop.create_task(_outcome(awaitable)) for awaitable in awaitables]
    try:
        run(tasks, seconds)
        return [task.result() if task.done() else TimedOut() for task in tasks]
    finally:
        if late := [task for task in tasks if task.cancel()]:
            run(late, _GRACE_SECONDS)


async def _outcome(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except USER_ERRORS as error:
        return error


class _EventLoop:
    """An event loop that gets a thread at the first `submit`. Whichever thread runs it holds `running`."""

    def __init__(self) -> None:
        self.loop, self.running, self.blocked = asyncio.new_event_loop(), threading.Lock(), False
        self._thread = threading.Thread(target=self._run_forever, name="tetherlm-async", daemon=True)

    def submit(self, coroutine: Coroutine[object, None, T]) -> Future[T]:
        with _lock:
            if self._thread.ident is None:
                self._thread.start()
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        future.add_done_callback(partial(self._check_if_blocked, coroutine))
        return future

    def _run_forever(self) -> None:
        self.running.acquire()
        while True:
            # asyncio gives an exit to the task's future, and then also lets it end the loop.
            with suppress(SystemExit, KeyboardInterrupt, TimedOut):
                self.loop.run_forever()

    def _check_if_blocked(self, coroutine: Coroutine[object, None, T], future: Future[T]) -> None:
        if not future.cancelled() or threading.current_thread() is self._thread:
            return
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        if not self.blocked and not answered.wait(2 * _GRACE_SECONDS):
            self.blocked = True
            self.loop.call_soon_threadsafe(setattr, self, "blocked", False)
            logger.warning(
                "An async function is blocking the event loop, which holds up every async tool and reward. "
                "Run its blocking calls through `await asyncio.to_thread(...)`, or make it a plain function."
            )
        if self.blocked and inspect.getcoroutinestate(coroutine) == inspect.CORO_RUNNING:
            _interrupt(self._thread)


def _unblocked_loop() -> _EventLoop:
    """The process's loop, or a spare one for as long as a coroutine is blocking that."""
    with _lock:
        if all(loop.blocked for loop in _loops):
            _loops.append(_EventLoop())
        return next((loop for loop in _loops if not loop.blocked), _loops[-1])


def _forget_loops() -> None:
    global _lock, _loops
    _lock, _loops = threading.Lock(), []


_lock = threading.Lock()
_loops: list[_EventLoop] = []
# A forked process has none of its parent's threads.
os.register_at_fork(after_in_child=_forget_loops)
