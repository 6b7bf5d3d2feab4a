"""The user's functions for a job, loaded before torch is, so that a mistake in them shows at once."""

import math
from contextlib import ExitStack
from typing import NamedTuple

from tetherlm.episodes.agent import Agent, load_agent
from tetherlm.episodes.tool_set import ToolSet
from tetherlm.errors import InputError, RewardError
from tetherlm.rewards.failure import USER_ERRORS, describe_exception
from tetherlm.rewards.loading import LoadedFiles, UserObject, load_object
from tetherlm.rewards.reward_set import RewardSet
from tetherlm.rewards.values import as_list, as_number
from tetherlm.settings import TaskOptions
from tetherlm.text import excerpt, listed


class AdvantageFunction(NamedTuple):
    function: UserObject

    def __call__(self, rewards: list[float | None]) -> list[float]:
        """For one group. The user's function sees only the scored completions, and the others get 0."""
        scored = [reward for reward in rewards if reward is not None]
        subject = f"The advantage_function {self.function.name!r}"
        try:
            returned = as_list(self.function.value(list(scored)), len(scored) + 1) if scored else []
        except USER_ERRORS as error:
            raise RewardError(
                f"{subject} raised {describe_exception(error)} for the rewards {scored}. Fix it."
            ) from error
        numbers = [one for one in map(as_number, returned or ()) if one is not None and math.isfinite(one)]
        if returned is None or not len(numbers) == len(returned) == len(scored):
            raise RewardError(
                f"{subject} must return one finite number a reward, and did not for {scored}. Fix it."
            )
        values = iter(numbers)
        return [0.0 if reward is None else next(values) for reward in rewards]


class UserCode(NamedTuple):
    rewards: RewardSet
    tools: ToolSet
    agent: Agent | None
    advantage_function: AdvantageFunction | None = None

    @classmethod
    def load(
        cls, options: TaskOptions, stack: ExitStack, advantage_function: object = None, scores: bool = True
    ) -> "UserCode":
        """`stack` closes the tools and the rewards. Unless it `scores`, no environment gives a reward."""
        files: LoadedFiles = {}
        tool_set = ToolSet(options, files, stack)
        rewards = RewardSet(
            options, environment_rewards=tool_set.rewarding_kinds if scores else (), files=files
        )
        stack.callback(rewards.close)
        if options.pass_reward not in (None, *rewards.names):
            raise InputError(
                f"pass_reward (--pass-reward) is {excerpt(options.pass_reward)}, but the rewards' names are "
                f"{listed(rewards.names)}. Give one of those."
            )
        agent = load_agent(options, files)
        if advantage_function is None:
            return cls(rewards, tool_set, agent)
        advantages = AdvantageFunction(load_object(advantage_function, "advantage_function", files))
        return cls(rewards, tool_set, agent, advantages)
