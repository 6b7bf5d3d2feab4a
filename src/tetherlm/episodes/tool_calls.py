"""Runs the tools that one of the model's turns calls."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from tetherlm.episodes.tool_set import Function, ToolSet, tool_names
from tetherlm.rewards.calling import Worker, in_background
from tetherlm.rewards.failure import USER_ERRORS, TimedOut, mask_secrets
from tetherlm.text import shorten

Call = Mapping[str, Any]


class Response(NamedTuple):
    """Tool results or a user's reply, and how many of the results are errors. No message ends the episode."""

    messages: list[dict[str, Any]]
    errors: int = 0
    # An environment's method never returned. It may still be running, so the episode cannot go on.
    timed_out: bool = False


class _Result(NamedTuple):
    content: str
    failed: bool = False
    timed_out: bool = False


def run_calls(tool_set: ToolSet, calls: Sequence[Call], environment: object, worker: Worker) -> Response:
    """Runs standalone tools side by side, and the environment's methods in order on its `worker`."""
    started = {
        index: in_background(partial(_run_standalone, tool_set, call))
        for index, call in enumerate(calls)
        if call["name"] in tool_set.tools
    }
    methods = {name: getattr(environment, name) for name in tool_names(environment.__class__)}
    results, timed_out = {}, False
    for index, call in enumerate(calls):
        if index not in started and not timed_out:
            results[index] = _run(tool_set, worker, methods.get(call["name"]), call)
            timed_out = results[index].timed_out
    results |= {index: future.result() for index, future in started.items()}
    messages = [
        {"role": "tool", "name": calls[index]["name"], "content": results[index].content}
        for index in sorted(results)
    ]
    return Response(messages, sum(result.failed for result in results.values()), timed_out)


def _run_standalone(tool_set: ToolSet, call: Call) -> _Result:
    with closing(tool_set.new_worker()) as worker:
        return _run(tool_set, worker, tool_set.tools[call["name"]], call)


def _run(tool_set: ToolSet, worker: Worker, function: Function | None, call: Call) -> _Result:
    try:
        if function is None:
            raise LookupError(f"Tool {call['name']} not found.")
        content = str(worker.call(_giving_text(function, call, tool_set.longest_result)))
    except USER_ERRORS as error:
        message = as_content(mask_secrets(str(error)), tool_set.longest_result)
        tool_set.monitor.note_failure(call["name"], message, isinstance(error, TimedOut))
        return _Result(str({"error": message}), True, isinstance(error, TimedOut | ChildProcessError))
    tool_set.monitor.note_success()
    return _Result(content)


def _giving_text(function: Function, call: Call, longest: int) -> Callable[[], object]:
    """Cuts a huge result where it is made, or those of all episodes would be in memory together."""

    async def text_of(awaitable: Awaitable[object]) -> str:
        return as_content(str(await awaitable), longest)

    def text() -> object:
        returned = function(**deepcopy(call["arguments"]))
        return text_of(returned) if inspect.isawaitable(returned) else as_content(str(returned), longest)

    text.__name__ = call["name"]
    return text


def as_content(text: str, longest: int) -> str:
    """Escapes half characters, which cannot be tokenized, and drops at once what could never fit."""
    return shorten(text, longest, tail=1).encode(errors="backslashreplace").decode()
