"""The process's event loop. It gets a thread of its own once something has to run in the background.

Users' clients and semaphores bind to the first loop that they meet, so all tools, rewards and jobs share one.
"""

import asyncio
import inspect
import logging
import os
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from tetherlm.rewards.deadline import interrupt_thread

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SECONDS_TO_ANSWER = 0.5


def submit(coroutine: Coroutine[object, None, Result]) -> Future[Result]:
    """Starts the coroutine, from any thread. Wait for it with a timeout, and cancel it if that passes.

    Cancelling also finds out whether a coroutine is blocking the loop. If so, later ones run on a spare
    loop until the first is free again.
    """
    with _lock:
        if all(loop.blocked for loop in _loops):
            _loops.append(_LoopThread())
        return next((loop for loop in _loops if not loop.blocked), _loops[-1]).submit(coroutine)


@contextmanager
def loop_to_run_here() -> Iterator[asyncio.AbstractEventLoop | None]:
    """The loop, if it has no thread yet and this thread is running no other, as a notebook's is."""
    with _lock:
        _loops.extend([] if _loops else [_LoopThread()])
        first = _loops[0]
    is_free = not first.has_thread and asyncio._get_running_loop() is None and first.running.acquire(False)
    try:
        yield first.loop if is_free else None
    finally:
        if is_free:
            first.running.release()


class _LoopThread:
    def __init__(self) -> None:
        self.blocked = False
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="tetherlm-async", daemon=True)
        self.has_thread, self.running = False, threading.Lock()

    def submit(self, coroutine: Coroutine[object, None, Result]) -> Future[Result]:
        def when_done(future: Future[Result]) -> None:
            if future.cancelled() and threading.current_thread() is not self._thread:
                self._check_for_block(coroutine)

        if not self.has_thread:
            self.has_thread = True
            self._thread.start()
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        future.add_done_callback(when_done)
        return future

    def _run(self) -> None:
        self.running.acquire()
        while True:
            # asyncio gives these to the task's future, and then also lets them end the loop.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def _check_for_block(self, cancelled: Coroutine[object, None, object]) -> None:
        if not (self.blocked or self._answers()):
            self.blocked = True
            self.loop.call_soon_threadsafe(setattr, self, "blocked", False)
            logger.warning(
                "An async function is blocking the event loop, which holds up every async tool and reward. "
                "Run its blocking calls through `await asyncio.to_thread(...)`, or make it a plain function."
            )
        if self.blocked and inspect.getcoroutinestate(cancelled) == inspect.CORO_RUNNING:
            assert self._thread.ident
            interrupt_thread(self._thread.ident)

    def _answers(self) -> bool:
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        return answered.wait(_SECONDS_TO_ANSWER)


def _forget_loops() -> None:
    global _lock, _loops
    _lock, _loops = threading.Lock(), []


_lock = threading.Lock()
_loops: list[_LoopThread] = []
# A forked process has none of its parent's threads.
os.register_at_fork(after_in_child=_forget_loops)
