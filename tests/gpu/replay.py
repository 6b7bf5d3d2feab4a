"""CUDA graphs for the stand-in device. A capture records each launch with its addresses and Python numbers.

A replay repeats those launches and runs none of the captured Python. So a tensor that was replaced, and not
updated in place, is stale here just as on a GPU.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from tests.gpu.device import tensors_in


class Graphs:
    """Counts the captures and the replays of all graphs."""

    def __init__(self, device):
        self.device, self.captures, self.replays = device, 0, 0
        self.freed_by_stream = Counter()
        self.sync_debug_mode = 0

    @contextmanager
    def capture(self, graph, pool=None, stream="shared", capture_error_mode="global"):
        self.captures += 1
        graph.stream, graph.freed_before = stream, self.freed_by_stream[stream]
        weakref.finalize(graph, self.freed_by_stream.update, [stream])
        self.device.graph = graph
        try:
            yield
        finally:
            self.device.graph = None
            graph.undo()

    def patches(self):
        yield mock.patch.multiple(
            torch.cuda,
            CUDAGraph=lambda: Graph(self),
            graph=self.capture,
            graph_pool_handle=object,
            Stream=object,
            current_stream=lambda: None,
            stream=nullcontext,
            is_current_stream_capturing=lambda: self.device.graph is not None,
            get_sync_debug_mode=lambda: self.sync_debug_mode,
            set_sync_debug_mode=lambda mode: setattr(self, "sync_debug_mode", mode),
        )


class Graph:
    def __init__(self, graphs):
        self._graphs, self._launches, self._originals = graphs, [], {}
        self.stream = self.freed_before = None

    def protect(self, tensors):
        """A real capture runs nothing. This one must, to learn the shapes, and then undoes what it wrote."""
        with self._graphs.device.unobserved():
            for storage in (tensor.untyped_storage() for tensor in tensors):
                if storage not in self._originals:
                    self._originals[storage] = storage.clone()

    def undo(self):
        with self._graphs.device.unobserved():
            while self._originals:
                storage, original = self._originals.popitem()
                storage.copy_(original)

    def record(self, function, args, kwargs, outputs):
        # A detached tensor keeps its address when the original is given other data.
        with self._graphs.device.unobserved():
            addresses = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, outputs))
        self._launches.append((function, *addresses))

    @torch.no_grad()
    def replay(self):
        graphs = self._graphs
        if graphs.freed_by_stream[self.stream] != self.freed_before:
            # Freeing a graph frees the cuBLAS workspace of its stream (pytorch#193402).
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        graphs.replays += 1
        graphs.device.is_busy = True
        with graphs.device.unobserved():
            for function, args, kwargs, outputs in self._launches:
                for output, value in zip(outputs, tensors_in([function(*args, **kwargs)]), strict=True):
                    output.copy_(value)
