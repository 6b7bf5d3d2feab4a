"""A step's groups, what the loss needs to know about each episode, and their form in a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tetherlm.episodes.groups import EpisodeReward, Group, PlayedEpisode, Transcript
from tetherlm.ops.episode import Episode
from tetherlm.training.job import Row


class Weighting(NamedTuple):
    """The reward less its group's baseline, and what multiplies the episode's token losses: 0 masks it."""

    centred_reward: float
    weight: float


class Scored(NamedTuple):
    """From the first update on a rollout. `entropy` is a sum, and `ref_logps` is empty with no reference."""

    logps: Sequence[float]
    ref_logps: Sequence[float]
    entropy: float
    advantage: float

    @property
    def k1(self) -> float | None:
        return sum(self.logps) - sum(self.ref_logps) if self.ref_logps else None


@dataclass(frozen=True)
class Rollout:
    """The groups of all processes. The other sequences have an entry an episode, group after group."""

    groups: Sequence[Group]
    weightings: Sequence[Weighting]
    # Empty until the first update.
    scored: Sequence[Scored] = ()

    @cached_property
    def played(self) -> list[PlayedEpisode]:
        return [one for group in self.groups for one in group.played]

    @cached_property
    def episodes(self) -> list[Episode]:
        return [one.episode for one in self.played]

    @cached_property
    def rewards(self) -> list[EpisodeReward]:
        return [one for group in self.groups for one in group.rewards]

    @cached_property
    def members(self) -> list[range]:
        """Each group's indices."""
        size = len(self.groups[0].played)
        return [range(start, start + size) for start in range(0, len(self.played), size)]

    def stored(self) -> list[Row]:
        return [
            {
                "row": group.row,
                "prompt": group.prompt,
                "samples": [self._stored_episode(index) for index in members],
            }
            for group, members in zip(self.groups, self.members, strict=True)
        ]

    @classmethod
    def from_stored(cls, stored: Sequence[Row]) -> "Rollout":
        samples = [sample for group in stored for sample in group["samples"]]
        groups = [
            Group(
                group["row"],
                group["prompt"],
                tuple(_played(group, sample) for sample in group["samples"]),
                tuple(
                    EpisodeReward(one["reward"], one["rewards"], one["extras"]) for one in group["samples"]
                ),
            )
            for group in stored
        ]
        return cls(
            groups,
            [Weighting(one["centred_reward"], one["weight"]) for one in samples],
            [Scored(one["logps"], one["ref_logps"], one["entropy"], one["advantage"]) for one in samples],
        )

    def _stored_episode(self, index: int) -> Row:
        played, reward, scored = self.played[index], self.rewards[index], self.scored[index]
        exchange = played.exchange
        return {
            "prompt_ids": list(played.episode.prompt_ids),
            "exchange": exchange
            and {
                "messages": exchange.messages,
                "tool_calls": exchange.tool_calls,
                "tool_errors": exchange.tool_errors,
            },
            "ids": list(played.episode.completion_ids),
            "mask": list(map(int, played.episode.mask)),
            "sampler_logps": list(played.sampler_logps),
            "finished": played.finished,
            "text": played.text,
            "reward": reward.total,
            "rewards": dict(reward.by_function),
            "extras": dict(reward.logged),
            "centred_reward": self.weightings[index].centred_reward,
            "weight": self.weightings[index].weight,
            "advantage": scored.advantage,
            "entropy": scored.entropy,
            "logps": list(scored.logps),
            "ref_logps": list(scored.ref_logps),
        }


def _played(group: Row, sample: Row) -> PlayedEpisode:
    """The first release stored the prompt's ids with the group, and no mask."""
    episode = Episode.of(sample.get("prompt_ids") or group["prompt_ids"], sample["ids"], sample.get("mask"))
    turns = sample.get("exchange")
    exchange = turns and Transcript(turns["messages"], turns["tool_calls"], turns["tool_errors"])
    return PlayedEpisode(
        episode, tuple(sample["sampler_logps"]), sample["finished"], sample["text"], exchange=exchange
    )
