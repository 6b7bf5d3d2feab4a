"""Compares expressions with math-verify, in a child process that is ended if a comparison takes too long."""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from tetherlm.errors import RewardError

# Processor time, so that a busy machine changes no reward.
SECONDS_PER_COMPARISON = 5.0
_WORKER = Path(__file__).with_name("expressions_worker.py")
# Out of time, or out of memory or stack in native code.
_ENDED_BY_THE_EXPRESSION = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)


class Verifier:
    """Its process starts at the first comparison, and again after `close`. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._stop()

    def equal(self, answer: str, completion: str) -> bool | None:
        """Returns None if the comparison had to be given up."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = _start()
                self._stop = weakref.finalize(self, _stop, self._process)
            process = self._process
            assert process.stdin and process.stdout
            try:
                print(json.dumps([answer, completion]), file=process.stdin, flush=True)
                if result := process.stdout.readline():
                    return result == "1\n"
                status = process.wait()
            except BaseException:
                self._stop()  # Or its late result would be taken for the next one.
                raise
            self._stop()
        if status not in _ENDED_BY_THE_EXPRESSION:
            raise RewardError(
                f"The process that runs math-verify ended with status {status}. "
                "Check that `import math_verify` works, and that memory is not running out."
            )
        return None


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        # Without -P, this folder's numbers.py would hide the standard module.
        [sys.executable, "-P", _WORKER, str(SECONDS_PER_COMPARISON)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        process_group=0,  # Ctrl-C is for the trainer.
    )


def _stop(process: subprocess.Popen[str]) -> None:
    # Leaving the block closes the pipes, which flushes a request that was cut short, and waits.
    with suppress(BrokenPipeError), process:
        process.kill()
