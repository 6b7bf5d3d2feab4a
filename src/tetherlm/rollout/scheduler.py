"""Assigns the cache's slots. A generation waits until there is one for its prompt and for its completion."""

import heapq
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tetherlm.ops.tree import Ids
from tetherlm.rollout.generation import Generation


class Capacity(NamedTuple):
    """The cache has `slots` completions and `prompt_slots` prompts, each shared by up to `group_size`."""

    slots: int
    prompt_slots: int
    group_size: int
    prompt_length: int
    # About this many prompt tokens, or given tokens, are computed at once.
    prefill_tokens: int
    # The tokens that a slot holds, if more than the rollout's `max_length`.
    completion_length: int = 0


@dataclass(eq=False)
class PromptSlot:
    index: int
    prompt: Ids = ()
    is_cached: bool = False
    users: int = 0


@dataclass(eq=False)
class Slot:
    """`cached` counts the completion's tokens that the model has computed."""

    index: int
    prompt_slot: PromptSlot
    generation: Generation
    cached: int = 0

    @property
    def uncached(self) -> int:
        return len(self.generation.ids) - self.cached


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._group_size, self._completion_length = capacity.group_size, capacity.completion_length
        self._prompt_slots = [PromptSlot(index) for index in range(capacity.prompt_slots)]
        # A heap, so that the slots in use stay near the cache's start.
        self._free = list(range(capacity.slots))
        self._waiting: deque[Generation] = deque()
        self._slots: dict[Generation, Slot] = {}
        # Finished, but cached until their slots are needed. The oldest is first.
        self._kept: list[Slot] = []

    @property
    def is_idle(self) -> bool:
        return not (self._slots or self._waiting)

    def add(self, generation: Generation) -> None:
        """One that continues a kept generation takes over its slot. Any other waits for its own."""
        for slot in sorted(self._kept, key=lambda slot: -len(slot.generation.ids)):
            if generation.take_over(slot.generation, self._completion_length):
                self._kept.remove(slot)
                slot.generation, self._slots[generation] = generation, slot
                return
        self._waiting.append(generation)

    def remove(self, generation: Generation, keep_cache: bool = False) -> None:
        (self._kept.append if keep_cache else self._vacate)(self._slots.pop(generation))

    def running(self) -> list[Slot]:
        """Admits waiting generations in their order, and returns the slots of all that have not stopped."""
        while self._waiting:
            if self._free and (prompt_slot := self._prompt_slot_for(self._waiting[0].prompt)):
                generation = self._waiting.popleft()
                prompt_slot.users += 1
                self._slots[generation] = Slot(heapq.heappop(self._free), prompt_slot, generation)
            elif self._kept:
                self._vacate(self._kept.pop(0))
            else:
                break
        return [slot for generation, slot in self._slots.items() if not generation.stop]

    def _vacate(self, slot: Slot) -> None:
        slot.prompt_slot.users -= 1
        heapq.heappush(self._free, slot.index)

    def _prompt_slot_for(self, prompt: Ids) -> PromptSlot | None:
        shared = (one for one in self._prompt_slots if one.users < self._group_size and one.prompt == prompt)
        unused = (one for one in self._prompt_slots if not one.users)
        prompt_slot = next(shared, None) or next(unused, None)
        if prompt_slot and prompt_slot.prompt != prompt:
            prompt_slot.prompt, prompt_slot.is_cached = prompt, False
        return prompt_slot
