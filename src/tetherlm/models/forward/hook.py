"""The attention hook. A model keeps its own forward, and hands the mixing of tokens to our layout."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from tetherlm.ops.attention import AttentionOptions

HOOK = "tetherlm"

# What a recurrent layer remembers, with one row a sequence. It is empty at the start of a text.
State = dict[str, Tensor]
# A recurrent layer: `(sequences, tokens, width)` and the state before, to its output and the state after.
Mixer = Callable[[Tensor, State], tuple[Tensor, State]]

_HARMLESS_TENSORS = ("position_ids", "cache_position")


class Layout(Protocol):
    """Knows which of a pass's N tokens follow which. Each layer calls one method, in the layers' order."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """`(N, heads, Dv)`, for `query (N, heads, D)`, and `key` and `value (N, key heads, ...)`."""

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """A recurrent layer's output for `hidden (N, width)`."""


class UnsupportedModel(Exception):
    """Why a model cannot take a faster path."""


@dataclass(frozen=True)
class ForwardPass:
    """One forward pass of ours. With no `layout`, as on the plain path, attention is the model's own."""

    layout: Layout | None
    compiled: bool = False
    checkpointing: bool = False
    # On a CPU: whether our C kernels may be used.
    native: bool = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Outside this, and on other threads, the model is stock, so that a reward or a tool can use it."""
        token = current_pass.set(self)
        try:
            with attention_set_to(HOOK if self.layout else None):
                yield
        finally:
            current_pass.reset(token)


current_pass: ContextVar[ForwardPass | None] = ContextVar("current_pass", default=None)


class _ThreadAttention(threading.local):
    """Compiled layers read this. They can trace a thread's variable, but not a context's."""

    def __init__(self) -> None:
        self.implementation: str | None = None


_attention = _ThreadAttention()
_configured = vars(PreTrainedConfig)["_attn_implementation"]
# Layers and masks ask the config which attention to use, and threads share the config. So the answer is
# made to depend on the thread that asks.
PreTrainedConfig._attn_implementation = _configured.getter(  # type: ignore[method-assign]
    lambda config: _attention.implementation or _configured.fget(config)
)


@contextmanager
def attention_set_to(implementation: str | None) -> Iterator[None]:
    """Inside this, models that this thread calls use that attention, or with None their own."""
    before, _attention.implementation = _attention.implementation, implementation
    try:
        yield
    finally:
        _attention.implementation = before


# A compiled layer breaks here, so that layouts are plain Python and their shapes cause no recompiling.
@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    extras = [
        name for name, extra in kwargs.items() if torch.is_tensor(extra) and name not in _HARMLESS_TENSORS
    ]
    if attention_mask is not None or extras:
        raise UnsupportedModel(f"its attention takes {extras[0] if extras else 'a mask of its own'}")
    running = current_pass.get()
    assert running and running.layout
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    output = running.layout.attend(query, key, value, AttentionOptions(scale, sliding_window, softcap, s_aux))
    return output[None], None


AttentionInterface.register(HOOK, _attend)
