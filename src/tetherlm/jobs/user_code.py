"""The user's functions for a job, loaded before torch is, so that a mistake in them shows at once."""

from typing import NamedTuple

from tetherlm.episodes.toolkit import Toolkit
from tetherlm.errors import InputError
from tetherlm.rewards.judge import Judge
from tetherlm.rewards.loading import Loaded, LoadedFiles, load_object
from tetherlm.settings import TaskOptions
from tetherlm.text import excerpt, listed


class UserCode(NamedTuple):
    judge: Judge
    toolkit: Toolkit
    advantage_function: Loaded | None = None

    @classmethod
    def load(cls, options: TaskOptions, advantage_function: object = None) -> "UserCode":
        files: LoadedFiles = {}
        toolkit = Toolkit(options, files)
        judge = Judge(options, environment_rewards=toolkit.rewarding_kinds, files=files)
        if options.pass_reward not in (None, *judge.names):
            raise InputError(
                f"pass_reward (--pass-reward) is {excerpt(options.pass_reward)}, but the rewards' names are "
                f"{listed(judge.names)}. Give one of those."
            )
        if advantage_function is None:
            return cls(judge, toolkit)
        return cls(judge, toolkit, load_object(advantage_function, "advantage_function", files))
