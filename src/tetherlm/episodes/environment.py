"""Runs one episode's environment, and the tools that the model calls in it."""

import inspect
import logging
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from tetherlm.chat.messages import Message, Messages
from tetherlm.episodes.seeding import seeded
from tetherlm.episodes.tool_set import Function, ToolSet, tool_names
from tetherlm.errors import RewardError
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import Worker, in_background
from tetherlm.rewards.failure import USER_ERRORS, TimedOut, describe_exception

log = logging.getLogger(__name__)


class Response(NamedTuple):
    """Tool results or a user's reply, and how many of the results are errors. No message ends the episode."""

    messages: Messages
    errors: int = 0


class EnvironmentSession:
    """Creates the episode's environment, if the job has one. It must always be closed."""

    def __init__(self, tool_set: ToolSet, prompt: Prompt, seed: int) -> None:
        self._tool_set, self._row, self._seed, self._worker = tool_set, prompt, seed, Worker(tool_set.timeout)
        self.environment: Any = None
        if tool_set.factories:
            with seeded(seed):
                self.environment = self._call_or_stop(
                    "environment_factory", tool_set.factories[tool_set.name_for(prompt)]
                )

    def close(self) -> None:
        try:
            if hasattr(self.environment, "close"):
                self._worker.call(self.environment.close)
        except USER_ERRORS as error:
            log.warning("%s.close raised %s.", type(self.environment).__name__, describe_exception(error))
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
        # The global generators are seeded too, so that a group shares its task however that is drawn.
        with seeded(self._seed + 1):
            added = self._call_for_text("reset", partial(self.environment.reset, **row)) or ""
        if isinstance(prompt, str):
            return prompt + added
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + added}]

    def responds_to(self, turn: Message) -> bool:
        return bool(turn.get("tool_calls")) or hasattr(self.environment, "user_reply")

    def respond(self, turn: Message) -> Response:
        """Results come in the calls' order. The environment's methods also run in that order."""
        calls = [call["function"] for call in turn.get("tool_calls") or ()]
        if not calls:
            reply = self._call_for_text("user_reply", partial(self.environment.user_reply, turn["content"]))
            return Response([] if reply is None else [{"role": "user", "content": reply}])
        functions = {tool.__name__: tool for tool in self._tool_set.tools}
        started = {
            index: in_background(partial(self._run_on_own_thread, functions[call["name"]], call))
            for index, call in enumerate(calls)
            if call["name"] in functions
        }
        methods = {name: getattr(self.environment, name) for name in tool_names(type(self.environment))}
        own = {
            index: _run(self._worker, methods.get(call["name"]), call)
            for index, call in enumerate(calls)
            if index not in started
        }
        results = [own[index] if index in own else started[index].result() for index in range(len(calls))]
        return Response([message for message, _ in results], sum(failed for _, failed in results))

    def _run_on_own_thread(self, function: Function, call: Mapping[str, Any]) -> tuple[Message, bool]:
        with closing(Worker(self._tool_set.timeout)) as worker:
            return _run(worker, function, call)

    def _call_for_text(self, method: str, function: Function) -> str | None:
        name = f"{type(self.environment).__name__}.{method}"
        text = self._call_or_stop(name, function)
        if not isinstance(text, str | None):
            raise RewardError(
                f"{name} returned a {type(text).__name__} for {self._row.location}. Return text, or None."
            )
        return text and _escape_surrogates(text)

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


def _run(worker: Worker, function: Function | None, call: Mapping[str, Any]) -> tuple[Message, bool]:
    """Returns the tool's message, and whether it is an error."""
    try:
        if function is None:
            raise LookupError(f"Tool {call['name']} not found.")
        content, failed = str(worker.call(partial(function, **deepcopy(call["arguments"])))), False
    except USER_ERRORS as error:
        content, failed = str({"error": str(error)}), True
    return {"role": "tool", "name": call["name"], "content": _escape_surrogates(content)}, failed


def _escape_surrogates(text: str) -> str:
    """Half a character, as from a cut output, could not be tokenized."""
    return text.encode(errors="backslashreplace").decode()
