"""CUDA graphs of the decode step, at a few batch sizes, on the trainer's own weights."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tetherlm.models.forward.route import OptimizationFailed

# A smaller batch takes as long, since reading the weights is all the work.
_SMALLEST_BATCH = 16


class CapturedSteps:
    """Calling it takes one step, for a batch size that `batch_for` gave."""

    def __init__(self, step: Callable[[int], None], rows: int) -> None:
        # Weak, so that dropping the step's owner frees its cache at once.
        self._step, self._rows = weakref.WeakMethod(step), rows
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        # Freeing any graph frees its stream's cuBLAS workspace, which others may use (pytorch#193402).
        self._stream = torch.cuda.Stream()

    def batch_for(self, running: int) -> int:
        return min(self._rows, max(_SMALLEST_BATCH, 1 << (running - 1).bit_length()))

    def __call__(self, batch: int) -> None:
        if batch in self._graphs:
            self._graphs[batch].replay()
            return
        step = self._step()
        assert step
        # The real step is also the warm-up that compiles; capturing records the work without doing it.
        step(batch)
        try:
            self._graphs[batch] = self._capture(lambda: step(batch))
        except Exception as error:  # The step has just run, so even a lack of memory is the capture's fault.
            raise OptimizationFailed("graphs", error) from error

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collection(),
            # A capture that fails to end would leave its own stream as the current one.
            torch.cuda.stream(torch.cuda.current_stream()),
            # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
            _waiting_refused(),
        ):
            step()
        return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold another graph, and freeing that during a capture would end the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _waiting_refused() -> Iterator[None]:
    """A model that waits for the GPU then raises before CUDA sees it, and the capture can end cleanly."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
