"""Played episodes and their rewards, as plain values that can pass between processes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from tetherlm.models.chat import Messages
from tetherlm.models.episode import Episode


@dataclass(frozen=True)
class PlayedEpisode:
    """`sampler_logps` are those of the sampled tokens, as the engine saw them."""

    episode: Episode
    sampler_logps: tuple[float, ...]
    finished: bool
    text: str


@dataclass(frozen=True)
class EpisodeReward:
    """None is unscored. `by_function` is before weighting, and `logged` is what `log_extra` was given."""

    total: float | None
    by_function: Mapping[str, float | None]
    logged: Mapping[str, object]


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, which is `row` of its set, and a reward for each."""

    row: int
    prompt: str | Messages
    played: tuple[PlayedEpisode, ...]
    rewards: tuple[EpisodeReward, ...]


def mean_of(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
