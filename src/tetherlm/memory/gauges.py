"""Memory in use, free and at its peak: PyTorch's allocator's on a GPU, and the whole process's on a CPU."""

import ctypes
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# A container's limit, its use, and the part of that use which is cache: cgroup version 2, then 1.
_CGROUP_FILES = [
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def in_use(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # What the allocator merely keeps differs from one start to the next.
    return psutil.Process().memory_info().rss


def possible(device: torch.device) -> int:
    """The most that this process could use."""
    return in_use(device) + int(0.95 * free(device))


def free(device: torch.device) -> int:
    """On a CPU, this process's share among those of its job."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    for folder, limit, used, cached in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # No such cgroup, or no limit.
            counts = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            left = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            available = min(
                available, left + int(counts[cached]) + int(counts[cached.replace("inactive", "active")])
            )
    return available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # On Linux, getrusage would give the parent process's peak if that is higher.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
