"""Gives played episodes to the rewards."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from tetherlm.episodes.groups import EpisodeReward, Group, PlayedEpisode
from tetherlm.episodes.player import Round
from tetherlm.ops.sampling import sample_key
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.judge import Judge, RewardBatch


class TrainerState(NamedTuple):
    """For rewards that read `trainer_state`."""

    steps_done: int = 0
    total_steps: int = 0


def reward_groups(
    judge: Judge,
    prompts: Sequence[Prompt],
    played: Sequence[PlayedEpisode],
    round: Round,
    state: TrainerState,
) -> tuple[list[Group], dict[str, float]]:
    """The groups, and what the rewards gave to `log_metric`."""
    size = round.group_size
    owners = [prompt for prompt in prompts for _ in range(size)]
    batch = RewardBatch(
        [owner.prompt for owner in owners],
        [one.text for one in played],
        [one.episode.completion_ids for one in played],
        [one.finished for one in played],
        [owner.columns for owner in owners],
        [owner.location for owner in owners],
        *state,
    )
    # So that a reward that draws random numbers repeats them in a resumed run.
    with seeded(sample_key("rewards", *round.stream, prompts[0].row)):
        scores = judge(batch)
    rewards = [
        EpisodeReward(
            total,
            {name: values[index] for name, values in scores.by_function.items()},
            {name: values[index] for name, values in scores.extras.items()},
        )
        for index, total in enumerate(scores.total)
    ]
    groups = [
        Group(
            prompt.row,
            prompt.prompt,
            tuple(played[start : start + size]),
            tuple(rewards[start : start + size]),
        )
        for prompt, start in zip(prompts, range(0, len(played), size), strict=True)
    ]
    return groups, scores.metrics


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seeds the global generators of `random`, NumPy and torch, and then puts them back as they were."""
    states, seed = (random.getstate(), np.random.get_state(), torch.get_rng_state()), key % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
