"""Settings of the native libraries in this process, for the command and for Python callers alike."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import psutil

# oneDNN keeps code and buffers for each shape that it has seen, and nearly every pass has a new shape.
_CACHE_CAPACITIES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Left to itself, glibc ends up with this threshold for mapping, and twice it for trimming.
_LARGEST_FROM_HEAP = 2**25
_LARGEST_WHEN_RETURNING = 2**17
# glibc cannot be asked for its threshold, so nested changes are remembered here.
_thresholds = [_LARGEST_FROM_HEAP]
_SECONDS_BETWEEN_LOOKS, _CROWDING_CORES = 0.5, 0.25


@contextmanager
def tuned_process() -> Iterator[None]:
    """Whatever the user has set in the environment stands."""
    for name, value in _CACHE_CAPACITIES.items():
        os.environ.setdefault(name, value)
    # By default PyTorch's idle threads spin so long that one other busy program can slow a run tenfold.
    spins = not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    is_too_late = "torch" in sys.modules
    if spins and not is_too_late:
        os.environ["GOMP_SPINCOUNT"] = "5000"
    with _yielding_when_crowded() if spins and is_too_late else nullcontext(), _keeping_freed_memory():
        yield


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For work that would fill the heap with holes: quantising weights, and gathering sharded ones."""
    if not (libc := _tunable_glibc()):
        yield
        return
    _thresholds.append(_LARGEST_WHEN_RETURNING)
    libc.mallopt(_M_MMAP_THRESHOLD, _thresholds[-1])
    try:
        yield
    finally:
        _thresholds.pop()
        libc.mallopt(_M_MMAP_THRESHOLD, _thresholds[-1])


def _tunable_glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None)
    is_ours = hasattr(libc, "malloc_trim") and not any(name.startswith("MALLOC_") for name in os.environ)
    return libc if is_ours else None


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc would give a step's memory back to the system, and the next step would fault it in again."""
    if not (libc := _tunable_glibc()):
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)
        libc.malloc_trim(0)


@contextmanager
def _yielding_when_crowded() -> Iterator[None]:
    """OpenMP has read its settings already. But it hardly spins while it has more threads than cores."""
    symbols, ended = ctypes.CDLL(None), threading.Event()
    if not hasattr(symbols, "GOMP_parallel"):
        yield
        return

    def wait_until(crowded: bool) -> None:
        while not ended.is_set():
            before = _others_cpu_seconds()
            ended.wait(_SECONDS_BETWEEN_LOOKS)
            if (_others_cpu_seconds() - before > _CROWDING_CORES * _SECONDS_BETWEEN_LOOKS) == crowded:
                return

    def watch() -> None:
        # Only while others are busy, since on an idle machine not spinning makes a step a tenth slower.
        while not ended.is_set():
            wait_until(crowded=True)
            # The team's threads sleep, and end with the thread that started them.
            with ThreadPoolExecutor(1, "sleeping-team") as owner:
                owner.submit(symbols.GOMP_parallel, symbols.getpid, None, (os.cpu_count() or 1) + 1, 0)
                wait_until(crowded=False)

    with ThreadPoolExecutor(1, "crowding-watch") as watcher:
        watcher.submit(watch)
        try:
            yield
        finally:
            ended.set()


def _others_cpu_seconds() -> float:
    everyone = psutil.cpu_times()
    return everyone.user + everyone.nice + everyone.system - time.process_time()
