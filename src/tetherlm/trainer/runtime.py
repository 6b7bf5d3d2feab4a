"""Settings of the native libraries in this process, for the command and for Python callers alike."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# oneDNN keeps code and buffers for each shape that it has seen, and nearly every pass has a new shape.
_CACHE_CAPACITIES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Left to itself, glibc ends up with this threshold for mapping, and twice it for trimming.
_LARGEST_FROM_HEAP = 2**25
_LARGEST_WHEN_RETURNING = 2**17
# glibc cannot be asked for its threshold, so nested changes are remembered here.
_thresholds = [_LARGEST_FROM_HEAP]
_thresholds_lock = threading.Lock()


@contextmanager
def tuned_process() -> Iterator[None]:
    """Whatever the user has set in the environment stands."""
    for name, value in _CACHE_CAPACITIES.items():
        os.environ.setdefault(name, value)
    # By default PyTorch's idle threads spin so long that one other busy program can slow a run tenfold.
    # OpenMP reads this once, when torch is imported.
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    with _keeping_freed_memory():
        yield


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For work that would fill the heap with holes: quantising or gathering weights, and users' tools."""
    if not (libc := _tunable_glibc()):
        yield
        return
    with _thresholds_lock:
        _thresholds.append(_LARGEST_WHEN_RETURNING)
        libc.mallopt(_M_MMAP_THRESHOLD, _thresholds[-1])
    try:
        yield
    finally:
        with _thresholds_lock:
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
