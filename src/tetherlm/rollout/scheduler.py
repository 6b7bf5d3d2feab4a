"""Which episode has which place in the cache. An episode waits until a slot and a room are free."""

import heapq
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tetherlm.ops.tree import Ids
from tetherlm.rollout.generation import Generation


class Capacity(NamedTuple):
    """A slot holds one completion. A room holds one prompt, for up to `seats` episodes at a time."""

    slots: int
    prompt_slots: int
    group_size: int
    prompt_length: int
    # About this many prompt tokens, or given tokens, are computed at once.
    prefill_tokens: int


@dataclass(eq=False)
class PromptSlot:
    index: int
    prompt: Ids = ()
    is_cached: bool = False
    occupants: int = 0


@dataclass(eq=False)
class Slot:
    """`cached` counts the completion's tokens that the model has computed."""

    index: int
    prompt_slot: PromptSlot
    live: Generation
    cached: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._group_size = capacity.group_size
        self._prompt_slots = [PromptSlot(index) for index in range(capacity.prompt_slots)]
        # A heap, so that the slots in use stay near the cache's start.
        self._free = list(range(capacity.slots))
        self._waiting: deque[Generation] = deque()
        self._slots: dict[Generation, Slot] = {}

    def add(self, live: Generation) -> None:
        self._waiting.append(live)

    def remove(self, live: Generation) -> None:
        slot = self._slots.pop(live)
        slot.prompt_slot.occupants -= 1
        heapq.heappush(self._free, slot.index)

    def running(self) -> list[Slot]:
        """Admits waiting episodes in their order, and returns the slots of all that have not stopped."""
        while (
            self._waiting and self._free and (prompt_slot := self._prompt_slot_for(self._waiting[0].prompt))
        ):
            live = self._waiting.popleft()
            prompt_slot.occupants += 1
            self._slots[live] = Slot(heapq.heappop(self._free), prompt_slot, live)
        return [slot for live, slot in self._slots.items() if not live.stop]

    def _prompt_slot_for(self, prompt: Ids) -> PromptSlot | None:
        shared = (
            prompt_slot
            for prompt_slot in self._prompt_slots
            if prompt_slot.occupants < self._group_size and prompt_slot.prompt == prompt
        )
        prompt_slot = next(shared, None) or next(
            (prompt_slot for prompt_slot in self._prompt_slots if not prompt_slot.occupants), None
        )
        if prompt_slot and prompt_slot.prompt != prompt:
            prompt_slot.prompt, prompt_slot.is_cached = prompt, False
        return prompt_slot
