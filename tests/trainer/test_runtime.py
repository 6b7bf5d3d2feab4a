import ctypes
import itertools
import threading

import pytest
import torch  # noqa: F401  It loads OpenMP.

from tetherlm.trainer import runtime


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "GOMP_parallel"), reason="needs GNU OpenMP")
def test_a_python_caller_stops_spinning_only_while_other_programs_are_busy(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    # Each look reads the others' seconds twice. They are idle, busy for two looks, and then idle again.
    readings = itertools.chain([0, 0, 0, 9, 9, 18], itertools.repeat(18))
    has_team, seen_enough = [], threading.Event()

    def others_cpu_seconds():
        has_team.append(any(one.name.startswith("sleeping-team") for one in threading.enumerate()))
        if len(has_team) == 10:
            seen_enough.set()
        return next(readings)

    monkeypatch.setattr(runtime, "_others_cpu_seconds", others_cpu_seconds)
    monkeypatch.setattr(runtime, "_SECONDS_BETWEEN_LOOKS", 0.001)
    with runtime.tuned_process():
        seen_enough.wait()
    assert has_team[:10:2] == [False, False, True, True, False]
