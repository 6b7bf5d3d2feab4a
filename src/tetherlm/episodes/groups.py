"""A rollout's data, as plain values that can pass between processes and into a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tetherlm.memory.planner import Plan
from tetherlm.models.language_model import LanguageModel
from tetherlm.models.packing import Group


@dataclass
class Sample:
    ids: list[int]
    sampler_logps: list[float]
    finished: bool
    text: str
    reward: float | None
    rewards: dict[str, float | None]
    extras: dict[str, Any]
    # Filled in by the first update on this rollout. `weight` multiplies its token losses; 0 masks it.
    centred_reward: float = 0.0
    weight: float = 0.0
    advantage: float = 0.0
    entropy: float = 0.0
    logps: list[float] = field(default_factory=list)
    ref_logps: list[float] = field(default_factory=list)


@dataclass
class SampledGroup:
    row: int
    prompt: Any
    prompt_ids: list[int]
    samples: list[Sample]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"samples": [vars(sample) for sample in self.samples]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), samples=[Sample(**sample) for sample in stored["samples"]])


def samples_of(groups: list[SampledGroup]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def token_ids(groups: list[SampledGroup]) -> list[Group]:
    return [Group(group.prompt_ids, [sample.ids for sample in group.samples]) for group in groups]


def tokens_in(model: LanguageModel, groups: list[SampledGroup]) -> int:
    return sum(
        model.tokens_in(len(one.prompt_ids), [len(sample.ids) for sample in one.samples]) for one in groups
    )


def micro_batches(
    model: LanguageModel, groups: list[SampledGroup], plan: Plan
) -> Iterator[list[list[SampledGroup]]]:
    """Whole groups, in order: several in one micro-batch, or one that had to be split into several."""
    batch: list[SampledGroup] = []
    room = 0
    for group in groups:
        tokens = tokens_in(model, [group])
        if batch and tokens > min(room, plan.split_above):
            yield [batch]
            batch = []
        if tokens > plan.split_above:
            yield [[part] for part in _split(model, group, plan.split_above)]
        else:
            room = (room if batch else plan.micro_batch_tokens) - tokens
            batch.append(group)
    if batch:
        yield [batch]


def _split(model: LanguageModel, group: SampledGroup, limit: int) -> list[SampledGroup]:
    parts: list[SampledGroup] = []
    for sample in group.samples:
        if parts and tokens_in(model, [replace(group, samples=[*parts[-1].samples, sample])]) <= limit:
            parts[-1].samples.append(sample)
        else:
            parts.append(replace(group, samples=[sample]))
    return parts
