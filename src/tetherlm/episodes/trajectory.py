"""The one record that passes from sampling to training, between processes, and into a checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any

from tetherlm.chat.messages import Messages
from tetherlm.ops.episode import Episode


@dataclass(frozen=True)
class Transcript:
    """The turns that followed the prompt, where there are tools or a user's replies."""

    messages: Messages
    tool_calls: int
    tool_errors: int
    # For an agent: each episode's own `prompt` and `messages`.
    segments: list[dict[str, Messages]] = field(default_factory=list)


@dataclass
class Trajectory:
    """All that was sampled for one reward. It is one episode, unless an agent rewrites its history."""

    episodes: list[Episode]
    # The model's last turn, and the same with its special tokens.
    text: str
    finished: bool
    transcript: Transcript | None = None
    text_with_tags: str = ""

    # From the rewards. None is unscored, `rewards` is before weighting, and `extras` came from `log_extra`.
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, object] = field(default_factory=dict)

    # The reward less its group's baseline, and what multiplies the token losses: 0 masks the trajectory.
    centred_reward: float = 0.0
    weight: float = 0.0
    # From the first update on it. Log-probs are of the sampled tokens, over its `scored_episodes`.
    advantage: float = 0.0
    logprobs: list[float] = field(default_factory=list)
    ref_logprobs: list[float] = field(default_factory=list)

    @property
    def scored_episodes(self) -> list[Episode]:
        """In an order that does not depend on which of an agent's parallel requests came first."""
        return sorted(self.episodes, key=lambda one: (one.prompt_ids, one.completion_ids, one.mask))

    @property
    def sampled_count(self) -> int:
        return sum(episode.sampled_count for episode in self.episodes)

    @property
    def completion_ids(self) -> list[int]:
        return [token for episode in self.episodes for token in episode.completion_ids]

    @property
    def sampler_logprobs(self) -> list[float]:
        return [value for episode in self.scored_episodes for value in episode.logprobs or ()]

    @property
    def k1(self) -> float | None:
        return sum(self.logprobs) - sum(self.ref_logprobs) if self.ref_logprobs else None

    @property
    def sampler_k1(self) -> float | None:
        return sum(self.sampler_logprobs) - sum(self.ref_logprobs) if self.ref_logprobs else None

    def to_dict(self) -> dict[str, Any]:
        """Unlike `dataclasses.asdict`, it does not copy token by token."""
        episodes = [
            {one.name: getattr(episode, one.name) for one in fields(Episode)} for episode in self.episodes
        ]
        return vars(self) | {"episodes": episodes, "transcript": self.transcript and vars(self.transcript)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Trajectory":
        episodes = [Episode(**episode) for episode in stored["episodes"]]
        transcript = stored["transcript"] and Transcript(**stored["transcript"])
        return cls(**{**stored, "episodes": episodes, "transcript": transcript})


@dataclass
class Group:
    """The trajectories of one prompt, which is `row` of its set."""

    row: int
    prompt: str | Messages
    trajectories: list[Trajectory]

    @property
    def episodes(self) -> list[Episode]:
        return [episode for trajectory in self.trajectories for episode in trajectory.scored_episodes]

    @property
    def is_tied(self) -> bool:
        return len({trajectory.reward for trajectory in self.trajectories} - {None}) < 2

    @property
    def has_signal(self) -> bool:
        """Whether the rewards alone would move the policy."""
        return any(one.centred_reward and one.weight for one in self.trajectories)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"trajectories": [trajectory.to_dict() for trajectory in self.trajectories]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Group":
        return cls(stored["row"], stored["prompt"], list(map(Trajectory.from_dict, stored["trajectories"])))


def trajectories_of(groups: Iterable[Group]) -> list[Trajectory]:
    return [trajectory for group in groups for trajectory in group.trajectories]


def turn_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    """Turns and calls are means over the trajectories. There are none where each is a single turn."""
    transcripts = [one.transcript for one in trajectories if one.transcript]
    if not transcripts:
        return {}
    calls = sum(one.tool_calls for one in transcripts)
    metrics = {
        "turns": fmean(
            sum(message["role"] == "assistant" for message in one.messages) for one in transcripts
        ),
        "tool_calls": calls / len(transcripts),
        "tool_error_share": sum(one.tool_errors for one in transcripts) / calls if calls else None,
    }
    if not transcripts[0].segments:
        return metrics
    counts = [len(one.segments) for one in transcripts]
    forked = fmean(count > 1 for count in counts)
    # An agent runs its own tools, so their errors cannot be seen.
    return metrics | {"tool_error_share": None, "segments": fmean(counts), "forked_share": forked}


def mean_of(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
