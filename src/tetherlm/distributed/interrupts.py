"""Ctrl-C, SIGTERM and SIGHUP end a computation at once, but wait for an update or a save to be whole."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tetherlm.errors import Interrupted

T = TypeVar("T")

_replaced_handlers: dict[int, Any] = {}


class Interrupts:
    """While this is entered, a signal raises `Interrupted` only inside `allowed`. Elsewhere it waits."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._allowed = self._installed = False

    def __enter__(self) -> Self:
        self._installed = threading.current_thread() is threading.main_thread() and not _replaced_handlers
        # Under nohup, a closed terminal is to be ignored.
        hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
        for number in (signal.SIGINT, signal.SIGTERM, *hangup) if self._installed else ():
            _replaced_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._installed:
            _restore_handlers()

    def allowed(self, work: Callable[[], T]) -> T:
        try:
            self._allowed = True
            self.raise_if_received()
            return work()
        finally:
            self._allowed = False
            # A reward may have caught the exception, or lost its workers to the signal: its result is void.
            self.raise_if_received()

    def hold(self) -> None:
        """For the rest of the work that is `allowed`, a signal waits."""
        self._allowed = False
        self.raise_if_received()

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _handle(self, number: int, _: object) -> None:
        self.received = number
        if self._allowed:
            raise Interrupted(number)


def _restore_handlers() -> None:
    while _replaced_handlers:
        number, handler = _replaced_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


# A worker that a reward forks must still die when the reward terminates it.
os.register_at_fork(after_in_child=_restore_handlers)
