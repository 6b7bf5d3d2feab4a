"""Which episode has which place in the cache. An episode waits until a slot and a room are free."""

import heapq
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from tetherlm.ops.tree import Ids
from tetherlm.rollout.live import LiveEpisode


class Capacity(NamedTuple):
    """A slot holds one completion. A room holds one prompt, for up to `seats` episodes at a time."""

    slots: int
    rooms: int
    seats: int
    prompt_length: int
    # About this many prompt tokens, or given tokens, are computed at once.
    prefill_tokens: int
    packs_weights: bool = False


@dataclass(eq=False)
class Room:
    index: int
    prompt: Ids = ()
    is_cached: bool = False
    occupants: int = 0


@dataclass(eq=False)
class Slot:
    """`cached` counts the completion's tokens that the model has computed."""

    index: int
    room: Room
    live: LiveEpisode
    cached: int = 0


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._seats = capacity.seats
        self._rooms = [Room(index) for index in range(capacity.rooms)]
        # A heap, so that the slots in use stay near the cache's start.
        self._free = list(range(capacity.slots))
        self._waiting: deque[LiveEpisode] = deque()
        self._slots: dict[LiveEpisode, Slot] = {}

    def add(self, live: LiveEpisode) -> None:
        self._waiting.append(live)

    def remove(self, live: LiveEpisode) -> None:
        slot = self._slots.pop(live)
        slot.room.occupants -= 1
        heapq.heappush(self._free, slot.index)

    def running(self) -> list[Slot]:
        """Admits waiting episodes in their order, and returns the slots of all that have not stopped."""
        while self._waiting and self._free and (room := self._room_for(self._waiting[0].prompt)):
            live = self._waiting.popleft()
            room.occupants += 1
            self._slots[live] = Slot(heapq.heappop(self._free), room, live)
        return [slot for live, slot in self._slots.items() if not live.stop]

    def _room_for(self, prompt: Ids) -> Room | None:
        shared = (room for room in self._rooms if room.occupants < self._seats and room.prompt == prompt)
        room = next(shared, None) or next((room for room in self._rooms if not room.occupants), None)
        if room and room.prompt != prompt:
            room.prompt, room.is_cached = prompt, False
        return room
