"""Gives played episodes to the rewards."""

from collections.abc import Sequence
from typing import NamedTuple

from tetherlm.chat.text_codec import TextCodec
from tetherlm.episodes.groups import EpisodeReward, Group
from tetherlm.episodes.runner import Played, Round
from tetherlm.episodes.seeding import seeded
from tetherlm.ops.sampling import sample_key
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.reward_set import RewardBatch, RewardSet
from tetherlm.rewards.tags import SpecialTokens


class TrainerState(NamedTuple):
    """For rewards that read `trainer_state`."""

    steps_done: int = 0
    total_steps: int = 0


def reward_groups(
    judge: RewardSet,
    codec: TextCodec,
    prompts: Sequence[Prompt],
    played: Played,
    round: Round,
    state: TrainerState,
) -> tuple[list[Group], dict[str, float]]:
    """The groups, and what the rewards gave to `log_metric`."""
    size, episodes = round.group_size, played.episodes
    owners, ids = (
        [prompt for prompt in prompts for _ in range(size)],
        [one.episode.completion_ids for one in episodes],
    )
    batch = RewardBatch(
        played.prompts,
        [one.text for one in episodes],
        ids,
        [one.finished for one in episodes],
        [owner.columns for owner in owners],
        [owner.location for owner in owners],
        *state,
        completions_with_tags=[one.text_with_tags for one in episodes],
        special_tokens=SpecialTokens.of(codec.tokenizer, ids),
        messages=[one.exchange.messages for one in episodes if one.exchange] or None,
        environments=played.environments,
    )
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
            played.prompts[start],
            tuple(episodes[start : start + size]),
            tuple(rewards[start : start + size]),
        )
        for prompt, start in zip(prompts, range(0, len(episodes), size), strict=True)
    ]
    return groups, scores.metrics
