"""The user's functions for a job, loaded before torch is, so that a mistake in them shows at once."""

from typing import NamedTuple

from tetherlm.episodes.tool_set import ToolSet
from tetherlm.errors import InputError
from tetherlm.rewards.loading import LoadedFiles, UserObject, load_object
from tetherlm.rewards.reward_set import RewardSet
from tetherlm.settings import TaskOptions
from tetherlm.text import excerpt, listed


class UserCode(NamedTuple):
    judge: RewardSet
    tool_set: ToolSet
    advantage_function: UserObject | None = None

    @classmethod
    def load(cls, options: TaskOptions, advantage_function: object = None) -> "UserCode":
        files: LoadedFiles = {}
        tool_set = ToolSet(options, files)
        judge = RewardSet(options, environment_rewards=tool_set.rewarding_kinds, files=files)
        if options.pass_reward not in (None, *judge.names):
            raise InputError(
                f"pass_reward (--pass-reward) is {excerpt(options.pass_reward)}, but the rewards' names are "
                f"{listed(judge.names)}. Give one of those."
            )
        if advantage_function is None:
            return cls(judge, tool_set)
        return cls(judge, tool_set, load_object(advantage_function, "advantage_function", files))
