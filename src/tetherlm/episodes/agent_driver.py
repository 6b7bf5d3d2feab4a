"""Runs one trajectory by running the user's agent against the chat endpoint."""

import logging
import secrets
import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial

from tetherlm.episodes.agent import CommandFailedError, Connection
from tetherlm.episodes.drivers import EpisodeStart, FinishedEpisode, SkippedGroupError
from tetherlm.episodes.rollout_loop import RolloutLoop, Steps, Wait
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import Trajectory, Transcript
from tetherlm.errors import RewardError
from tetherlm.rewards.calling import in_background
from tetherlm.rewards.failure import TimedOut, describe_exception
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.server.completion import ServedModel
from tetherlm.server.sessions import EpisodeSession

log = logging.getLogger(__name__)

# It has no slash, since frameworks read what comes before one as a provider.
_MODEL_NAME = "tetherlm"
_LEAST_WAIT_SECONDS = 0.05


class AgentEndpoint:
    """A job's endpoint. It listens on loopback until it is closed, and knows the open episodes' keys."""

    def __init__(self) -> None:
        from tetherlm.server.app import serving

        self.sessions: dict[str, EpisodeSession] = {}
        self._stack = ExitStack()
        self.base_url = self._stack.enter_context(serving(_MODEL_NAME, self.sessions.get, "127.0.0.1", 0))
        self._failures = 0

    def close(self) -> None:
        self._stack.close()

    def note_failure(self, message: str) -> None:
        """Warns ever more rarely, so that a flaky agent does not flood the terminal."""
        self._failures += 1
        if self._failures.bit_count() == 1:
            log.warning("%s Left unscored (failure %d of the agent).", message, self._failures)


class AgentDriver:
    def __init__(
        self,
        task: Task,
        loop: RolloutLoop,
        start: EpisodeStart,
        params: SamplingParams,
        endpoint: AgentEndpoint,
    ) -> None:
        self._task, self._start, self._endpoint = task, start, endpoint
        model = ServedModel(task.chat, task.limits.context, task.limits.vocab_size, loop.sample)
        self._session = EpisodeSession(model, params, start.key)
        self._api_key, self._stack = f"sk-{secrets.token_hex(24)}", ExitStack()

    def run(self) -> Steps[FinishedEpisode]:
        agent, row, session = self._task.agent, self._start.prompt, self._session
        assert agent
        self._endpoint.sessions[self._api_key] = session
        connection = Connection(
            self._endpoint.base_url, self._api_key, _MODEL_NAME, self._start.group_seed % 2**32
        )
        running = agent.start(connection, row.columns | {"prompt": row.prompt}, self._stack)
        has_ended = yield Wait(in_background(partial(self._wait_for, running)), "agents")
        error = running.exception() if has_ended else TimedOut()
        self.close()

        # An agent that ran out of tokens has no way on, so its error is the model's doing.
        if session.replies and (error is None or (has_ended and session.ran_out)):
            result = None if error else running.result()
            return FinishedEpisode(row.prompt, self._trajectory(has_returned=not error), agent_result=result)
        message = f"The agent {agent.label!r} {self._describe(error, has_ended)} for {row.location}."
        if self._task.options.on_reward_error == "stop":
            fix = "Fix it" if has_ended else "Raise --agent-timeout"
            raise RewardError(
                f"{message} {fix}, or use --on-reward-error skip to leave such episodes unscored."
            ) from error
        if not session.replies:
            raise SkippedGroupError(message)
        self._endpoint.note_failure(message)
        return FinishedEpisode(row.prompt, self._trajectory(has_returned=False), failed=True)

    def close(self) -> None:
        self._endpoint.sessions.pop(self._api_key, None)
        self._session.close()
        self._stack.close()

    def _wait_for(self, running: Future[object]) -> bool:
        """Whether the agent ended in time."""
        while (left := self._task.options.agent_timeout - self._session.own_seconds) > 0:
            if wait([running], min(max(left, _LEAST_WAIT_SECONDS), threading.TIMEOUT_MAX)).done:
                return True
        return False

    def _describe(self, error: BaseException | None, has_ended: bool) -> str:
        if not has_ended:
            return f"timed out after {self._task.options.agent_timeout:g} s"
        if error is None:
            return "never got a reply from the model at the base URL that it was given,"
        what = str(error) if isinstance(error, CommandFailedError) else f"raised {describe_exception(error)}"
        return what.replace(self._api_key, "***")

    def _trajectory(self, has_returned: bool) -> Trajectory:
        segments, last = self._session.segments(), self._session.replies[-1]
        transcript = Transcript(
            self._session.messages,
            tool_calls=sum(len(reply.message.get("tool_calls") or ()) for reply in self._session.replies),
            tool_errors=0,
            segments=[{"prompt": segment.prompt, "messages": segment.messages} for segment in segments],
        )
        text, episodes = last.message["content"], [segment.episode for segment in segments]
        finished = has_returned and last.finish_reason != "length"
        return Trajectory(episodes, text, finished, transcript, text_with_tags=text)
