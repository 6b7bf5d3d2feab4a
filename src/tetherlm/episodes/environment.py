"""One episode's environment, from its creation and reset to its close."""

import inspect
import logging
import sys
from copy import deepcopy
from functools import partial
from typing import Any

from tetherlm.chat.messages import Message, Messages
from tetherlm.episodes.tool_calls import Response, as_content, run_calls
from tetherlm.episodes.tool_set import Function, ToolSet
from tetherlm.errors import RewardError
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.failure import USER_ERRORS, TimedOut, describe_exception

log = logging.getLogger(__name__)


class EnvironmentSession:
    """Creates the episode's environment, if the job has one. It must always be closed."""

    def __init__(self, tool_set: ToolSet, prompt: Prompt, seed: int) -> None:
        self._tool_set, self._row, self._seed, self._worker = tool_set, prompt, seed, tool_set.new_worker()
        self.environment: Any = None
        # A method timed out and may still change the environment, so no reward may read it.
        self.timed_out = False
        if tool_set.factories:
            factory = tool_set.factory_for(prompt, seed)
            self.environment = self._call_or_stop("environment_factory", factory)

    def close(self) -> None:
        try:
            if hasattr(self.environment, "close"):
                self._worker.call(self.environment.close)
        except USER_ERRORS as error:
            log.warning("%s.close raised %s.", self.environment.__class__.__name__, describe_exception(error))
        finally:
            self._worker.close()

    def opening(self) -> str | Messages:
        """Resets the environment, and returns the prompt with what that added."""
        prompt = self._row.prompt
        if self.environment is None:
            return prompt
        parameters = inspect.signature(self.environment.reset).parameters
        row = deepcopy({**self._row.columns, "prompt": prompt})
        if None not in self._tool_set.factories:
            del row["environment"]
        if "seed" in parameters and row.get("seed") is None:
            row["seed"] = self._seed % 2**31
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        added = self._call_for_text("reset", partial(self.environment.reset, **row)) or ""
        if isinstance(prompt, str):
            return prompt + added
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + added}]

    def responds_to(self, turn: Message) -> bool:
        return bool(turn.get("tool_calls")) or hasattr(self.environment, "user_reply")

    def respond(self, turn: Message) -> Response:
        calls = [call["function"] for call in turn.get("tool_calls") or ()]
        if not calls:
            user_reply = partial(self.environment.user_reply, turn["content"])
            reply = self._call_for_text("user_reply", user_reply, self._tool_set.longest_result)
            return Response([] if reply is None else [{"role": "user", "content": reply}])
        response = run_calls(self._tool_set, calls, self.environment, self._worker)
        self.timed_out = response.timed_out
        return response

    def _call_for_text(self, method: str, function: Function, longest: int = sys.maxsize) -> str | None:
        name = f"{self.environment.__class__.__name__}.{method}"
        text = self._call_or_stop(name, function)
        if not isinstance(text, str | None):
            raise RewardError(
                f"{name} returned a {type(text).__name__} for {self._row.location}. Return text, or None."
            )
        return text and as_content(text, longest)

    def _call_or_stop(self, name: str, function: Function) -> object:
        """Unlike a tool's failure, which the model is told of, this one stops the run."""
        try:
            return self._worker.call(function)
        except TimedOut:
            where = f"{self._tool_set.timeout:g} s for {self._row.location}"
            raise RewardError(f"{name} timed out after {where}. Raise --tool-timeout.") from None
        except USER_ERRORS as error:
            raise RewardError(
                f"{name} raised {describe_exception(error)} for {self._row.location}. Fix its code."
            ) from error
