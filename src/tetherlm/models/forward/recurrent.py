"""Recurrent and convolution layers, run by their own forward from a state that we keep.

Such a layer is known by its kind: a module that owns a causal convolution and takes a cache.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tetherlm.models.forward.hook import Mixer, State
from tetherlm.ops.tree import Chain
from tetherlm.ops.upload import upload

_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")


def cache_keyword(module: nn.Module) -> str | None:
    """The name under which `module` takes its cache, if it is a recurrent layer."""
    if not hasattr(module, "layer_idx") or not any(isinstance(part, nn.Conv1d) for part in module.children()):
        return None
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in _CACHE_KEYWORDS if name in parameters), None)


def as_mixer(forward: Callable[..., Tensor], keyword: str) -> Mixer:
    def mixer(hidden: Tensor, state: State) -> tuple[Tensor, State]:
        cache = _StandInCache(state)
        return forward(hidden, **{keyword: cache}), cache.state

    return mixer


class _StandInCache:
    """What a layer asks of transformers' cache. Nothing is written in place, so gradients pass through."""

    def __init__(self, state: State) -> None:
        self.state = dict(state)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(f"conv{state_idx}")

    def update_conv_state(
        self, new: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        past = self.get_conv_state(layer_idx, state_idx)
        whole = torch.cat(
            [new.new_zeros(*new.shape[:2], conv_kernel_size - 1) if past is None else past, new], 2
        )
        self.state[f"conv{state_idx}"] = whole[..., new.shape[2] :]
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(f"recurrent{state_idx}")

    def update_recurrent_state(self, new: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.state[f"recurrent{state_idx}"] = new
        return new

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return True  # Otherwise a single step would overwrite the convolution's state.

    # transformers 5.17 asks for the same through these two.
    def has_previous_state(self, layer_idx: int, state_idx: int = 0) -> bool:
        return bool(self.state)

    @property
    def layers(self) -> dict[int, SimpleNamespace]:
        conv, recurrent = self.get_conv_state(0), self.get_recurrent_state(0)
        layer = SimpleNamespace(conv_states=[conv], recurrent_states=[recurrent], record_past=True)
        return defaultdict(lambda: layer)


class _Call(NamedTuple):
    chains: list[int]
    tokens: Tensor  # (chains, T): a short chain repeats its last token


class ChainSchedule:
    """Runs a mixer along chains of tokens, each from the state in which its parent ended.

    Chains whose last state is wanted run unpadded, with others of their length. The rest are padded at their
    ends, where no real token can see it.
    """

    def __init__(self, chains: Sequence[Chain], device: torch.device, every_state: bool) -> None:
        self._chains, self._calls = chains, []
        depths: list[int] = []
        alike = defaultdict(list)
        for index, (start, end, parent, forks) in enumerate(chains):
            depths.append(0 if parent is None else depths[parent] + 1)
            exact = forks or every_state
            alike[depths[-1], exact, end - start if exact else (end - start - 1).bit_length()].append(index)
        real = []
        for (_, exact, _), members in sorted(alike.items()):
            starts, ends = torch.tensor([chains[index][:2] for index in members]).T[:, :, None]
            # A layer takes a single token by a path that works in place, and so has no gradient.
            tokens = starts + torch.arange(max(int((ends - starts).max()), 1 if exact else 2))
            self._calls.append(_Call(members, upload(tokens.minimum(ends - 1), device)))
            real.append(torch.where(tokens < ends, tokens, -1).flatten())
        self._places = upload(torch.cat(real).argsort()[-chains[-1].end :], device)

    def run(self, mixer: Mixer, hidden: Tensor, initial: State | None = None) -> tuple[Tensor, list[State]]:
        """The output, and each chain's last state. `initial` has a row a chain, if none has a parent."""
        outputs, states = [], [State() for _ in self._chains]
        for members, tokens in self._calls:
            parents = [parent for index in members if (parent := self._chains[index].parent) is not None]
            before = {name: values[members] for name, values in (initial or {}).items()}
            if parents:
                before = {
                    name: torch.stack([states[one][name] for one in parents]) for name in states[parents[0]]
                }
            output, after = mixer(hidden.index_select(0, tokens.flatten()).unflatten(0, tokens.shape), before)
            outputs.append(output.flatten(0, 1))
            for name, values in after.items():
                for index, own in zip(members, values.unbind(), strict=True):
                    states[index][name] = own
        return torch.cat(outputs).index_select(0, self._places), states
