"""Compares each kernel with its plain PyTorch twin in float32, on inputs that are made to show a fault.

An error is that of the worst row, against the row's own size: a mean over rows would hide one wrong key.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.tree import Branch, TokenTree

# Rounding stays several times below these, and a missing or misweighted key goes far above.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.03}
_LONG_PROMPT, _LONG_COMPLETION = 300, 140


class AttentionShape(NamedTuple):
    """One attention layer of a model. With `keys_of`, it reads that earlier layer's keys and values."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int | None = None
    cap: float | None = None
    has_sinks: bool = False
    keys_of: int | None = None


@dataclass(frozen=True)
class KernelCheck:
    """The operations that a model with these layers and this head would call."""

    layers: frozenset[AttentionShape]
    vocabulary: int
    transform: LogitTransform
    dtype: torch.dtype
    device: torch.device
    # Attention's gradient is compared too, if the model is to be trained.
    backward: bool = True
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    def error(self, backend: Backend, operation: str) -> float:
        """`operation` names a field of `Backend`."""
        compare: Callable[..., float] = getattr(self, f"_{operation}")
        if not operation.endswith("attention"):
            return compare(backend)
        return _worst(compare(backend, layer) for layer in sorted(self.layers, key=repr))

    def _tree_attention(self, backend: Backend, layer: AttentionShape) -> float:
        long, short = tuple(range(_LONG_PROMPT)), (0, 1, 1)
        rests = [(long, 1, _LONG_COMPLETION), (long, 2, 9), (short, 1, 20), ((1,), 1, 0)]
        tree = TokenTree.of([Branch(prompt, (token,) * length) for prompt, token, length in rests])
        inputs, options = self._new_tokens(len(tree), layer), self._options(layer)
        grad = self._noise(len(tree), layer.heads, layer.value_width)

        def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
            leaves = [part.to(dtype, copy=True).requires_grad_(self.backward) for part in inputs]
            with torch.set_grad_enabled(self.backward):
                output = attend(*leaves, TreeMask.of(tree), options)
            return [output, *(torch.autograd.grad(output, leaves, grad.to(dtype)) if self.backward else ())]

        ours, plain = (
            results(backend.tree_attention, self.dtype),
            results(PYTORCH.tree_attention, torch.float32),
        )
        # A row of a gradient can be nearly 0, so gradients are compared whole.
        pairs = zip(ours[1:], plain[1:], strict=True)
        return _worst(
            [_row_error(ours[0], plain[0]), *(_row_error(a.flatten(), b.flatten()) for a, b in pairs)]
        )

    @torch.no_grad()
    def _decode_attention(self, backend: Backend, layer: AttentionShape) -> float:
        """Two steps, so that the second reads what the first stored."""
        sizes = [(2, _LONG_PROMPT), (4, _LONG_COMPLETION + 2)]
        widths = layer.key_width, layer.value_width
        shapes = [(count, layer.key_heads, length, width) for count, length in sizes for width in widths]
        cache = LayerCache(*(self._noise(*shape) for shape in shapes))
        # One key among hundreds weighs little, so those at the edges get large values.
        cache.prompt_values[0, :, [0, -1]] *= 30
        cache.values[2, :, [0, _LONG_COMPLETION - 1]] *= 30
        plain_cache, options = (
            LayerCache(*(part.to(torch.float32, copy=True) for part in cache)),
            self._options(layer),
        )
        table = [[2, 0, 3], [_LONG_COMPLETION, 0, 5], [_LONG_PROMPT, 3, _LONG_PROMPT], [[2, 0], [-1, 1]]]
        rows, errors = DecodeRows(*(torch.tensor(part, device=self.device) for part in table)), []
        for _ in range(2):
            new = self._new_tokens(3, layer)
            query, key, value = (part.float() for part in new)
            expected = PYTORCH.decode_attention(query, key, value, plain_cache, rows, options)
            errors.append(_row_error(backend.decode_attention(*new, cache, rows, options), expected))
            rows.places.add_(1)
        return _worst([*errors, *map(_row_error, cache, plain_cache)])

    def _sample(self, backend: Backend) -> float:
        raw, numbers = self._logits(), torch.arange(4, device=self.device)
        (tokens, logps), expected = (
            twin.sample(raw, numbers * 7919, numbers * 100, self.transform) for twin in (backend, PYTORCH)
        )
        return _row_error(logps[:, None], expected[1][:, None]) if torch.equal(tokens, expected[0]) else 1.0

    def _tile_sums(self, backend: Backend) -> float:
        raw, targets = self._logits(), self._targets()
        return _row_error(*(twin.tile_sums(raw, targets, self.transform) for twin in (backend, PYTORCH)))

    def _tile_gradient(self, backend: Backend) -> float:
        raw = self._logits()
        rest = self._targets(), self.transform(raw).logsumexp(1) + 1, self._noise(4).float(), self.transform
        expected = PYTORCH.tile_gradient(raw.float(), *rest)
        return _row_error(backend.tile_gradient(raw, *rest), expected)

    def _new_tokens(self, count: int, layer: AttentionShape) -> tuple[Tensor, Tensor, Tensor]:
        """Queries are scaled so that scores deviate by 2, where a wrong scale changes the weights clearly."""
        query = self._noise(count, layer.heads, layer.key_width) * (2 / layer.scale / layer.key_width**0.5)
        of_width = partial(self._noise, count, layer.key_heads)
        return query, of_width(layer.key_width), of_width(layer.value_width)

    def _options(self, layer: AttentionShape) -> AttentionOptions:
        sinks = self._noise(layer.heads) + 3 if layer.has_sinks else None
        # A window that the inputs do not reach would go unchecked.
        return AttentionOptions(layer.scale, layer.window and min(layer.window, 200), layer.cap, sinks)

    def _logits(self) -> Tensor:
        return self._noise(4, self.vocabulary) * 2

    def _targets(self) -> Tensor:
        return torch.tensor([0, self.vocabulary - 1, -1, self.vocabulary], device=self.device)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)


def _row_error(actual: Tensor, expected: Tensor) -> float:
    sizes = expected.norm(dim=-1)
    return ((actual.float() - expected).norm(dim=-1) / sizes.clamp(min=0.1 * sizes.median())).max().item()


def _worst(errors: Iterable[float]) -> float:
    """Unlike `max`, it keeps a NaN."""
    return torch.tensor([0.0, *errors]).max().item()
