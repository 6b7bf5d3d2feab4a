"""Plays a group of episodes for each prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.groups import PlayedEpisode
from tetherlm.memory.planner import Planner
from tetherlm.models.chat import PromptEncoder
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.tree import Ids
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rollout.engine import Engine, Engines
from tetherlm.rollout.sampling import Sampling
from tetherlm.rollout.scheduler import Capacity


class Round(NamedTuple):
    """One rollout. An episode's random numbers follow from `stream`, its row and its place in the group."""

    stream: tuple[int | str, ...]
    group_size: int
    sampling: Sampling

    def key(self, row: int, place: int) -> int:
        return sample_key(*self.stream, row, place)


@dataclass(frozen=True)
class Player:
    engines: Engines
    planner: Planner
    tokenizer: PreTrainedTokenizerBase
    encoder: PromptEncoder
    longest_prompt: int

    def play(self, prompts: Sequence[Prompt], round: Round) -> list[PlayedEpisode]:
        """Each prompt's episodes, one group after another."""
        encoded = self.encoder.encode([one.prompt for one in prompts], [one.location for one in prompts])
        starts = [
            (tuple(ids), round.key(prompt.row, place))
            for prompt, ids in zip(prompts, encoded, strict=True)
            for place in range(round.group_size)
        ]
        episodes = self.planner.within(
            "rollout", lambda _: self._engine([ids for ids, _ in starts], round).complete(starts)
        )
        texts = self.tokenizer.batch_decode([live.ids for live in episodes], skip_special_tokens=True)
        return [
            PlayedEpisode(live.episode, tuple(live.logps), live.stop != "length", text)
            for live, text in zip(episodes, texts, strict=True)
        ]

    def _engine(self, prompts: list[Ids], round: Round) -> Engine:
        counts = Counter(prompts).values()
        seats = min(round.group_size, max(counts))
        slots, rooms = self.planner.slots_and_rooms(sum(-(-count // seats) for count in counts), seats)
        # With graphs the cache is kept for later steps, so it has room for any prompt.
        longest = max(*map(len, prompts), self.longest_prompt * self.engines.model.route.graphs)
        capacity = Capacity(slots, rooms, min(seats, slots), longest, self.planner.forward_tokens)
        return self.engines.new(round.sampling, capacity)
