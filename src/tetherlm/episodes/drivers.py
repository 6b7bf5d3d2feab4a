"""Runs one trajectory: opens its environment, and takes turns between that and the model."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol

from tetherlm.chat.messages import ChatPrompt, Messages
from tetherlm.episodes.conversation import Conversation
from tetherlm.episodes.environment import EnvironmentSession
from tetherlm.episodes.rollout_loop import RolloutLoop, Steps, Wait
from tetherlm.episodes.seeding import Seeding
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import Trajectory
from tetherlm.errors import InputError, RewardError
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import in_background

# Before the second and the third try of a reset that failed.
_PAUSE_SECONDS = (0.5, 1.0)
# When a run stops, a reset that is under way gets this long to end before its environment is closed.
_GRACE_SECONDS = 5.0


class EpisodeStart(NamedTuple):
    """`key` seeds the episode's tokens, and `group_seed` its environment."""

    prompt: Prompt
    key: int
    group_seed: int


class FinishedEpisode(NamedTuple):
    """A trajectory before its reward. One that has `failed` is left unscored."""

    prompt: str | Messages
    trajectory: Trajectory
    environment: object = None
    failed: bool = False
    agent_result: object = None


class SkippedGroupError(Exception):
    """An episode could not start, and the settings say to go on without its group."""


class EpisodeDriver(Protocol):
    def run(self) -> Steps[FinishedEpisode]: ...

    def close(self) -> None:
        """It is called whatever happened, from any thread, and perhaps again."""


class ConversationDriver:
    """For a single turn, tools, and environments. `encode` gives a prompt's token ids."""

    def __init__(
        self,
        task: Task,
        loop: RolloutLoop,
        start: EpisodeStart,
        seeding: Seeding,
        encode: Callable[[ChatPrompt], list[int]],
    ) -> None:
        self._task, self._loop, self._start, self._seeding, self._encode = task, loop, start, seeding, encode
        self._sessions, self._is_closed = ExitStack(), threading.Event()
        self._opening: list[Future[object]] = []

    def run(self) -> Steps[FinishedEpisode]:
        task, loop, row = self._task, self._loop, self._start.prompt
        shown = task.chat.prompt_of(row, task.tools.schemas_for(row))
        if task.tools.factories:
            self._opening.append(in_background(self._open))
            shown = shown._replace(prompt=(yield Wait(self._opening[0], "resets")))
        else:
            self._create()
        generation = yield loop.generate(self._checked(self._encode(shown)), self._start.key)
        conversation = Conversation(task.rules, shown, self._session, generation)
        while conversation.take_turn():
            respond = partial(self._session.respond, conversation.messages[-1])
            response = yield Wait(in_background(partial(self._seeding.unseeded, respond)), "tools")
            if not (tokens := conversation.take_response(response)):
                break
            yield loop.extend(generation, tokens)
            if not generation.turn:  # The response took all the tokens that were left.
                break
        loop.finish(generation)
        # A method that timed out may still change the environment, so no reward may read that.
        return FinishedEpisode(
            shown.prompt, conversation.trajectory(), self._session.environment, self._session.timed_out
        )

    def close(self) -> None:
        self._is_closed.set()
        wait(self._opening, _GRACE_SECONDS)
        self._sessions.close()

    def _open(self) -> object:
        """Makes and resets an environment, a new one for each try, and returns the prompt that it gives."""
        kind = f"reset {self._task.tools.name_for(self._start.prompt)}"
        steps = [self._create, lambda: self._session.opening()]
        attempt = partial(self._seeding.call, kind, self._start.group_seed, steps)
        for pause in _PAUSE_SECONDS:
            try:
                return attempt()
            except RewardError:
                self._is_closed.wait(pause)
        try:
            return attempt()
        except RewardError as error:
            if self._task.options.on_reward_error == "skip":
                raise SkippedGroupError(error) from error
            raise RewardError(
                f"{error} It was tried three times. --on-reward-error skip leaves such prompts out."
            ) from error.__cause__

    def _create(self) -> None:
        self._sessions.close()
        if self._is_closed.is_set():
            raise SkippedGroupError("The run has stopped.")
        self._session = EnvironmentSession(self._task.tools, self._start.prompt, self._start.group_seed)
        self._sessions.callback(self._session.close)

    def _checked(self, ids: list[int]) -> list[int]:
        limits = self._task.limits
        if not (problem := limits.problem(ids)):
            return ids
        message = f"{self._start.prompt.location}: with what the environment added, {problem}"
        if not limits.is_too_long(len(ids)):
            raise InputError(message)
        if self._task.options.on_long_prompt == "skip":
            raise SkippedGroupError(message)
        raise InputError(f"{message} --on-long-prompt skip leaves such prompts out.")
