"""Ends the process when a tool holds the GIL for good, as `9**9**9` does.

No thread can act then, so this file also runs as a process of its own. It is told which calls are running
whenever one starts or ends. A call ends at its timeout at the latest, so a longer silence means a hang.
"""

import io
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_GRACE_SECONDS = 10.0
_TICK_SECONDS = 0.25


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._command = [sys.executable, "-P", __file__, str(timeout + _GRACE_SECONDS)]
        self._process: subprocess.Popen[bytes] | None = None
        self._running: list[str] = []
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, name: str) -> Iterator[None]:
        with self._lock:
            self._running.append(name)
            self._report()
        try:
            yield
        finally:
            with self._lock:
                self._running.remove(name)
                if self._process:
                    self._report()

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                self._process.communicate()
                self._process = None

    def _report(self) -> None:
        self._process = self._process or subprocess.Popen(self._command, stdin=subprocess.PIPE, bufsize=0)
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(" or ".join(sorted(set(self._running))).encode() + b"\n")


def _watch(seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    trainer, reports = psutil.Process(os.getppid()), io.FileIO(sys.stdin.fileno())
    running, silence = "", 0.0
    while silence < seconds:
        if select.select([reports], [], [], _TICK_SECONDS)[0]:
            if not (line := reports.readline()):
                return
            running, silence = line.decode().strip(), 0.0
        # Ticks are counted rather than the clock read, since a paused process or machine is not hanging.
        elif running and trainer.status() != psutil.STATUS_STOPPED:
            silence += _TICK_SECONDS
    print(
        f"\nerror: {running} is past tool_timeout, and Python's global lock is held by it or by a reward "
        "that runs beside it, so the process is ended. Run again with --isolate-tools, under which such a "
        "call only gives an error result, and a reward is waited for. Training resumes from its last "
        "checkpoint.",
        file=sys.stderr,
        flush=True,
    )
    trainer.kill()


if __name__ == "__main__":
    _watch(float(sys.argv[1]))
