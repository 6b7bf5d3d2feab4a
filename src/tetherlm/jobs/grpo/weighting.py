"""What depends on the whole rollout, of all processes: centred rewards, and the loss's divisor."""

import math
from collections.abc import Sequence

import torch

from tetherlm.episodes.groups import Group
from tetherlm.errors import RewardError
from tetherlm.jobs.grpo.batch import Weighting
from tetherlm.ops.advantages import reward_advantages
from tetherlm.ops.loss import row_weights
from tetherlm.rewards.failure import USER_ERRORS, describe_exception
from tetherlm.rewards.loading import UserObject
from tetherlm.rewards.values import as_list, as_number
from tetherlm.settings import GrpoSettings


def weigh(
    groups: Sequence[Group], settings: GrpoSettings, advantage_function: UserObject | None = None
) -> list[Weighting]:
    if advantage_function:
        centred = [value for group in groups for value in _advantages(group, advantage_function)]
    else:
        totals = [math.nan if one.total is None else one.total for group in groups for one in group.rewards]
        rewards = torch.tensor(totals, dtype=torch.float64)
        centred = reward_advantages(rewards, settings.num_generations, settings.scale_rewards).tolist()
    played = [one for group in groups for one in group.played]
    trained = [one.finished or not settings.mask_truncated_completions for one in played]
    lengths = torch.tensor([one.episode.sampled_count for one in played]) * torch.tensor(trained)
    weights = row_weights(lengths, settings.loss_type, settings.max_completion_length) * (lengths > 0)
    return list(map(Weighting, centred, weights.tolist()))


def _advantages(group: Group, function: UserObject) -> list[float]:
    """The function sees only the scored episodes. The others get 0."""
    rewards = [one.total for one in group.rewards if one.total is not None]
    subject = f"The advantage_function {function.name!r}"
    try:
        returned = as_list(function.value(list(rewards)), len(rewards) + 1) if rewards else []
    except USER_ERRORS as error:
        raise RewardError(
            f"{subject} raised {describe_exception(error)} for the rewards {rewards}. Fix it."
        ) from error
    numbers = [
        number for number in map(as_number, returned or ()) if number is not None and math.isfinite(number)
    ]
    if returned is None or not len(numbers) == len(returned) == len(rewards):
        raise RewardError(
            f"{subject} must return one finite number a reward, and did not for {rewards}. Fix it."
        )
    values = iter(numbers)
    return [0.0 if one.total is None else next(values) for one in group.rewards]
