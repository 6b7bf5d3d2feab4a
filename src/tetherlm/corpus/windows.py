"""Windows over a corpus's tokens: `context` ids as features, and the next as the label."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tetherlm.corpus.arrays import StoredArray, allocate
from tetherlm.corpus.views import Buffer, View, checked_int, held_out_count

WindowBatch = tuple[np.ndarray, np.ndarray]
_BUFFER_TOKENS = 1 << 23
_GATHER_WINDOWS = 1 << 15


def _features_and_labels(windows: np.ndarray) -> WindowBatch:
    if windows.shape[1] > 8:
        return windows[:, :-1].astype(np.int64), windows[:, -1].astype(np.int64)
    # numpy pays for each row of a strided copy, so narrow windows go a column at a time.
    features = np.empty((len(windows), windows.shape[1] - 1), np.int64)
    for column in range(features.shape[1]):
        features[:, column] = windows[:, column]
    return features, windows[:, -1].astype(np.int64)


class Windows(View[WindowBatch]):
    """A view of a corpus's tokens. Its batches are int64 arrays: features (B, context) and labels (B,)."""

    def __init__(self, tokens: StoredArray, dtype: np.dtype, span: range, context: int, stride: int) -> None:
        self.context = checked_int("context", context, 1)
        self.stride = checked_int("stride", stride, 1)
        self._tokens, self._dtype, self._span = tokens, dtype, span
        self._starts = range(span.start, span.stop - self.context, self.stride)
        # A run's last window spills into one more block. Where windows are few, longer runs dilute that cost.
        run_tokens = 1 << 15 if self.stride < 256 else 1 << 17
        self.run_length = max(1, run_tokens // self.stride)
        self.runs_per_buffer = max(1, _BUFFER_TOKENS // max(run_tokens, 2 * self.context))

    def __len__(self) -> int:
        return len(self._starts)

    def split(self, held_out: float) -> tuple["Windows", "Windows"]:
        """Returns a training view and a held-out view. No token is in both.

        Args:
            held_out: The share of the tokens to hold out, from 0 to 1. They are taken from the end.
        """
        cut = len(self._span) - held_out_count(len(self._span), held_out)
        return (
            Windows(self._tokens, self._dtype, self._span[:cut], self.context, self.stride),
            Windows(self._tokens, self._dtype, self._span[cut:], self.context, self.stride),
        )

    def in_order(self, batch_size: int) -> Iterator[WindowBatch]:
        """Yields every window once, without shuffling.

        Args:
            batch_size: The number of windows in a batch.
        """
        batch_size = checked_int("batch_size", batch_size, 1)
        if self.stride > 2 * self.context:  # Most tokens are in no window, and a batch may span the corpus.
            for first in range(0, len(self), batch_size):
                yield self._gather(np.arange(first, min(first + batch_size, len(self))))
            return
        step = batch_size * max(1, self.run_length // batch_size)
        for first in range(0, len(self), step):
            starts = self._starts[first : first + step]
            tokens = self._tokens.read(starts[0], starts[-1] + self.context + 1, self._dtype)
            windows = sliding_window_view(tokens, self.context + 1)[:: self.stride]
            for start in range(0, len(windows), batch_size):
                yield _features_and_labels(windows[start : start + batch_size])

    def _load(self, runs: list[range]) -> Buffer[WindowBatch]:
        width = self.context + 1
        run_tokens = (self.run_length - 1) * self.stride + width
        tokens = allocate(len(runs) * run_tokens, self._dtype)
        starts = [self._starts[run[0]] for run in runs]
        stops = [self._starts[run[-1]] + width for run in runs]
        self._tokens.read_into(tokens, starts, stops, range(0, len(tokens), run_tokens))
        # Each window is one opaque item, overlapping the next, so that a batch is a single 1-D lookup.
        item = np.dtype((np.void, width * tokens.itemsize))
        windows = np.ndarray(len(tokens) - width + 1, item, tokens, strides=tokens.strides)
        gap = run_tokens - self.run_length * self.stride
        return Buffer(
            locate=lambda numbers: numbers * self.stride + numbers // self.run_length * gap,
            take=lambda places: _features_and_labels(windows[places].view(self._dtype).reshape(-1, width)),
        )

    def _gather(self, indices: np.ndarray) -> WindowBatch:
        width = self.context + 1
        windows = np.empty((len(indices), width), self._dtype)
        by_position = indices.argsort()
        for first in range(0, len(indices), _GATHER_WINDOWS):
            rows = by_position[first : first + _GATHER_WINDOWS]
            starts = self._span.start + indices[rows] * self.stride
            targets = (rows * width).tolist()
            self._tokens.read_into(windows.reshape(-1), starts.tolist(), (starts + width).tolist(), targets)
        return _features_and_labels(windows)

    def _join(self, batches: list[WindowBatch]) -> WindowBatch:
        if not batches:
            return self._gather(np.empty(0, np.int64))
        features, labels = zip(*batches, strict=True)
        return np.concatenate(features), np.concatenate(labels)
