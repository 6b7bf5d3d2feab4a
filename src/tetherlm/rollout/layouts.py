"""The three passes of a rollout, as layouts that read and fill the cache."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tetherlm.models.forward.hook import Mixer, State
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.recurrent import ChainSchedule
from tetherlm.models.forward.tree_layout import TreeLayout
from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.decode_attention import DecodeRows
from tetherlm.ops.tree import Branch, Chain
from tetherlm.rollout.cache import Cache
from tetherlm.rollout.scheduler import PromptSlot, Slot


class Prefill(TreeLayout):
    """Prompts, with each distinct prefix computed once and then stored with every prompt that has it."""

    def __init__(self, model: LanguageModel, cache: Cache, prompt_slots: Sequence[PromptSlot]) -> None:
        tree, device = model.tree_of([Branch(one.prompt) for one in prompt_slots]), model.device
        super().__init__(tree, model.route.backend, device)
        self._layers, self._states = iter(cache.layers), iter(cache.states)
        self._indices = [prompt_slot.index for prompt_slot in prompt_slots]
        self._nodes = torch.tensor(np.concatenate(tree.paths), device=device)
        self._prompt_slots, self._places = _prompt_spans(prompt_slots, device)
        self.last = [int(path[-1]) for path in tree.paths]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache = next(self._layers)
        cache.prompt_keys[self._prompt_slots, :, self._places] = key[self._nodes]
        cache.prompt_values[self._prompt_slots, :, self._places] = value[self._nodes]
        return super().attend(query, key, value, options)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        chains = self._tree.chains()
        output, states = ChainSchedule(chains, hidden.device, every_state=True).run(mixer, hidden)
        by_last_node = {chain.end - 1: state for chain, state in zip(chains, states, strict=True)}
        _store(next(self._states).prompt_slots, self._indices, [by_last_node[node] for node in self.last])
        return output


class Extension:
    """The tokens that were given to stopped episodes, each after its last sampled one."""

    def __init__(self, model: LanguageModel, cache: Cache, slots: Sequence[Slot]) -> None:
        self._attend, device = model.route.backend.tree_attention, model.device
        self._layers, self._states = iter(cache.layers), iter(cache.states)
        by_prompt_slot: dict[PromptSlot, list[Slot]] = defaultdict(list)
        for slot in slots:
            by_prompt_slot[slot.prompt_slot].append(slot)
        # In this order, the queries that see a key are always one unbroken range.
        self.slots = slots = [slot for members in by_prompt_slot.values() for slot in members]
        ends = np.cumsum([slot.uncached for slot in slots]).tolist()
        queries = dict(zip(slots, zip([0, *ends], ends, strict=False), strict=True))
        self._chains = [Chain(*queries[slot], None, False) for slot in slots]
        self.last = [end - 1 for end in ends]
        self._prompts = _prompt_spans(by_prompt_slot, device)
        self._earlier = _spans([(slot.index, 0, slot.cached) for slot in slots], device)
        self._new = _spans([(slot.index, slot.cached, len(slot.generation.ids)) for slot in slots], device)

        keys = []  # Each key's first query, the end of its queries, and its position.
        for prompt_slot, members in by_prompt_slot.items():
            keys += [
                (queries[members[0]][0], queries[members[-1]][1], at) for at in range(len(prompt_slot.prompt))
            ]
        for slot in slots:
            keys += [(*queries[slot], len(slot.prompt_slot.prompt) + place) for place in range(slot.cached)]
        for slot, (first, end) in queries.items():
            keys += [
                (one, end, len(slot.prompt_slot.prompt) + slot.cached + one - first)
                for one in range(first, end)
            ]
        self._visibility = TreeMask(*torch.tensor(keys).T.contiguous(), ends[-1])  # type: ignore[call-arg]
        self.ids = torch.tensor(
            [token for slot in slots for token in slot.generation.ids[slot.cached :]], device=device
        )
        self.positions = self._visibility.positions[-ends[-1] :].to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache = next(self._layers)

        def with_cached(new: Tensor, prompts: Tensor, completions: Tensor) -> Tensor:
            completions[self._new[0], :, self._new[1]] = new
            earlier = completions[self._earlier[0], :, self._earlier[1]]
            return torch.cat([prompts[self._prompts[0], :, self._prompts[1]], earlier, new])

        keys = with_cached(key, cache.prompt_keys, cache.keys)
        values = with_cached(value, cache.prompt_values, cache.values)
        return self._attend(query, keys, values, self._visibility, options)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        stored, indices = next(self._states).slots, [slot.index for slot in self.slots]
        before = {name: values[indices] for name, values in stored.items()}
        output, states = ChainSchedule(self._chains, hidden.device, every_state=True).run(
            mixer, hidden, before
        )
        _store(stored, indices, states)
        return output


class DecodeLayout:
    """One token a row. It never waits for the device, and writes in place, so it can be captured."""

    def __init__(self, model: LanguageModel, cache: Cache, rows: DecodeRows) -> None:
        self._attend, self._rows = model.route.backend.decode_attention, rows
        self._layers, self._states = iter(cache.layers), iter(cache.states)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return self._attend(query, key, value, next(self._layers), self._rows, options)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        stored, slots = next(self._states).slots, self._rows.slots
        output, state = mixer(
            hidden[:, None], {name: one.index_select(0, slots) for name, one in stored.items()}
        )
        for name, values in stored.items():
            values.index_copy_(0, slots, state[name].to(values.dtype))
        return output[:, 0]


def _spans(spans: Sequence[tuple[int, int, int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """For spans of (slot, start, end), the slot of every token and its index there."""
    owners = np.repeat([owner for owner, _, _ in spans], [end - start for _, start, end in spans])
    places = np.concatenate([np.arange(start, end) for _, start, end in spans])
    return torch.tensor(owners, device=device), torch.tensor(places, device=device)


def _prompt_spans(prompt_slots: Iterable[PromptSlot], device: torch.device) -> tuple[Tensor, Tensor]:
    return _spans([(one.index, 0, len(one.prompt)) for one in prompt_slots], device)


def _store(stored: State, indices: list[int], states: list[State]) -> None:
    for name, values in stored.items():
        values[indices] = torch.stack([state[name] for state in states]).to(values.dtype)
