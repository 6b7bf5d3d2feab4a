"""The fast path's runner: prefill, extension and decoding, over one cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.llama_layers import llama_layers
from tetherlm.ops.decode_attention import DecodeRows
from tetherlm.ops.tree import Branch
from tetherlm.rollout.cache import Cache
from tetherlm.rollout.decode_step import decode_step
from tetherlm.rollout.generation import sample_next
from tetherlm.rollout.graphs import CapturedSteps
from tetherlm.rollout.layouts import Extension, Prefill
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity, PromptSlot, Slot

T = TypeVar("T")

# Reading the sampled tokens waits for the GPU, so with graphs it is done only this often.
_STEPS_BETWEEN_SYNCS = 8


class Decoder:
    """A decode step's inputs and outputs are tensors at fixed addresses, which a CUDA graph needs."""

    def __init__(self, model: LanguageModel, sampling: SamplingParams, capacity: Capacity) -> None:
        self._model, self._sampling, self._capacity = model, sampling, capacity
        route, rows = model.route, max(2, capacity.slots)
        # Rows that only pad a batch write to one more slot.
        slots = capacity.slots + (route.graphs or route.compiled)
        self._cache = Cache(model, capacity.prompt_slots, capacity.prompt_length, slots, sampling.max_length)
        with model.device:
            # For each row: its last token, random key, slot, cached completion tokens and prompt length.
            self._table = torch.zeros(5, rows, dtype=torch.int64)
            self._members = torch.zeros(capacity.prompt_slots, capacity.group_size, dtype=torch.int64)
            self._logps = torch.zeros(rows)
        self._layers = llama_layers(model)
        self._graphs = CapturedSteps(self._step, rows) if route.graphs else None

    def serves(self, sampling: SamplingParams, wanted: Capacity) -> bool:
        sizes = zip(self._capacity[:4], wanted[:4], strict=True)
        fits = self._capacity.prefill_tokens <= wanted.prefill_tokens and all(
            have >= need for have, need in sizes
        )
        return fits and sampling == self._sampling

    def advance(self, running: list[Slot]) -> None:
        if new := [slot for slot in running if not slot.generation.ids]:
            self._prefill(new)
        elif extended := [slot for slot in running if slot.uncached > 1]:
            for slots in self._in_passes(extended, lambda _, slot: slot.uncached):
                self._extend(slots)
        else:
            self._decode(running)

    def _prefill(self, slots: list[Slot]) -> None:
        model, cache = self._model, self._cache
        prompt_slots = list(dict.fromkeys(slot.prompt_slot for slot in slots))

        def new_tokens(previous: PromptSlot | None, new: PromptSlot) -> int:
            before = Branch(previous.prompt if previous else ())
            return len(new.prompt) - model.shared_tokens(before, Branch(new.prompt))

        missing = sorted((one for one in prompt_slots if not one.is_cached), key=lambda one: one.prompt)
        for some in self._in_passes(missing, new_tokens):
            layout = Prefill(model, cache, some)
            hidden = model.hidden(layout.ids, layout.positions, layout)
            cache.last_hidden[[one.index for one in some]] = hidden[layout.last]
        for prompt_slot in missing:
            prompt_slot.is_cached = True
        sources, targets = [slot.prompt_slot.index for slot in slots], [slot.index for slot in slots]
        for states in cache.states:
            for name, values in states.slots.items():
                values[targets] = states.prompt_slots[name][sources]
        raw = model.raw_logits(cache.last_hidden[[one.index for one in prompt_slots]])
        row_of = {prompt_slot: row for row, prompt_slot in enumerate(prompt_slots)}
        generations = [slot.generation for slot in slots]
        sample_next(model, raw[[row_of[slot.prompt_slot] for slot in slots]], generations)

    def _extend(self, slots: list[Slot]) -> None:
        layout = Extension(self._model, self._cache, slots)
        hidden = self._model.hidden(layout.ids, layout.positions, layout)[layout.last]
        for slot in slots:
            slot.cached = len(slot.generation.ids)
        sample_next(self._model, self._model.raw_logits(hidden), [slot.generation for slot in layout.slots])

    def _decode(self, slots: list[Slot]) -> None:
        route, count = self._model.route, len(slots)
        # One row alone would be compiled as a case of its own.
        batch = self._graphs.batch_for(count) if self._graphs else max(count, 2 if route.compiled else 1)
        self._upload(slots, batch)
        # Steps past an episode's stop leave its keys usable, but would spoil a recurrent layer's state.
        steps = _STEPS_BETWEEN_SYNCS if self._graphs and not route.states else 1
        tokens, logps = [], []
        for _ in range(min(steps, *(slot.generation.tokens_left for slot in slots))):
            (self._graphs or self._step)(batch)
            tokens.append(self._table[0, :count].clone())
            logps.append(self._logps[:count].clone())
        for slot, *sampled in zip(
            slots, torch.stack(tokens, 1).tolist(), torch.stack(logps, 1).tolist(), strict=True
        ):
            for token, logp in zip(*sampled, strict=True):
                slot.generation.add_sampled(token, logp)
            slot.cached = len(slot.generation.ids) - 1

    def _upload(self, slots: list[Slot], batch: int) -> None:
        rows = []
        for slot in slots:
            generation = slot.generation
            rows.append((generation.ids[-1], generation.key, slot.index, slot.cached, len(generation.prompt)))
        rows += [(0, 0, self._capacity.slots, 0, 0)] * (batch - len(slots))
        self._table[:, :batch] = torch.tensor(rows).T
        members: list[list[int]] = [[] for _ in range(self._capacity.prompt_slots)]
        for row, slot in enumerate(slots):
            members[slot.prompt_slot.index].append(row)
        group_size = self._capacity.group_size
        self._members.copy_(torch.tensor([group + [-1] * (group_size - len(group)) for group in members]))

    def _step(self, batch: int) -> None:
        """One more token for the first `batch` rows. It never waits for the device, so it can be captured."""
        model = self._model
        tokens, keys, slots, places, prompt_lengths = self._table[:, :batch]
        rows = DecodeRows(slots, places, prompt_lengths, self._members)
        hidden = decode_step(model, self._layers, self._cache, tokens, rows)
        places.add_(1)
        chosen, logps = self._sampling.choose(model, model.raw_logits(hidden), keys, places)
        tokens.copy_(chosen)
        self._logps[:batch] = logps

    def _in_passes(self, items: Sequence[T], new_tokens: Callable[[T | None, T], int]) -> Iterator[list[T]]:
        """`items` in order, in passes of about `prefill_tokens`. `new_tokens` also gets the item before."""
        some: list[T] = []
        total = 0
        for item in items:
            if some and total + new_tokens(some[-1], item) > self._capacity.prefill_tokens:
                yield some
                some, total = [], 0
            total += new_tokens(some[-1] if some else None, item)
            some.append(item)
        if some:
            yield some
