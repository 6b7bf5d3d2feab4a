"""Played episodes and their rewards, as plain values that can pass between processes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from tetherlm.chat.template import Messages
from tetherlm.ops.episode import Episode


@dataclass(frozen=True)
class Transcript:
    """The turns of an episode with tools or a user's replies, after its prompt."""

    messages: Messages
    tool_calls: int
    tool_errors: int


@dataclass(frozen=True)
class PlayedEpisode:
    """`sampler_logps` are of the sampled tokens, as the engine saw them. `text` is the model's last turn."""

    episode: Episode
    sampler_logps: tuple[float, ...]
    finished: bool
    text: str
    text_with_tags: str = ""
    exchange: Transcript | None = None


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

    @property
    def is_tied(self) -> bool:
        return len({one.total for one in self.rewards} - {None}) < 2


def exchange_metrics(played: Sequence[PlayedEpisode]) -> dict[str, float | None]:
    """Turns and calls are means over the episodes. There are none for episodes of one turn."""
    exchanges = [one.exchange for one in played if one.exchange]
    if not exchanges:
        return {}
    calls = sum(one.tool_calls for one in exchanges)
    return {
        "turns": fmean(sum(message["role"] == "assistant" for message in one.messages) for one in exchanges),
        "tool_calls": calls / len(exchanges),
        "tool_error_share": sum(one.tool_errors for one in exchanges) / calls if calls else None,
    }


def mean_of(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
