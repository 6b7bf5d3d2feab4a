"""Says on the terminal when tools are broken, since otherwise only the model sees their errors."""

import asyncio
import logging
import threading
from collections import Counter

from tetherlm.text import shorten, visible

log = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 32
_BLOCKED_LOOP = (
    "The tool %s timed out. This job was started inside a running event loop, which it blocks until it ends, "
    "so a tool that awaits a client, queue or task of that loop never finishes. Create those inside the tool."
)


class CallMonitor:
    """Warns once: after many failures in a row, or at the end if no call ever worked."""

    def __init__(self) -> None:
        self._blocks_a_loop = asyncio._get_running_loop() is not None
        self._errors: Counter[str] = Counter()
        self._has_worked = self._has_warned = False
        self._lock = threading.Lock()

    def note_success(self) -> None:
        with self._lock:
            self._errors.clear()
            self._has_worked = True

    def note_failure(self, tool: str, error: str, timed_out: bool) -> None:
        with self._lock:
            self._errors[visible(shorten(f"{tool}: {error}", 300))] += 1
            if timed_out and self._blocks_a_loop:
                self._blocks_a_loop = False
                log.warning(_BLOCKED_LOOP, tool)
            if self._errors.total() >= _FAILURES_IN_A_ROW:
                self._warn()

    def close(self) -> None:
        if self._errors and not self._has_worked:
            self._warn()

    def _warn(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        [(error, count)] = self._errors.most_common(1)
        which = "The latest tool calls have all" if self._has_worked else "Every tool call has"
        log.warning(f"{which} failed. The commonest error ({count} of {self._errors.total()}): {error}")
