"""Runs the tools that one of the model's turns calls."""

from collections.abc import Mapping, Sequence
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
    # One of the environment's methods timed out. It may still be running, so the episode cannot go on.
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
    methods = {name: getattr(environment, name) for name in tool_names(type(environment))}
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
        returned = worker.call(partial(function, **deepcopy(call["arguments"])))
        return _Result(as_content(str(returned), tool_set.longest_result))
    except USER_ERRORS as error:
        content = str({"error": as_content(mask_secrets(str(error)), tool_set.longest_result)})
        return _Result(content, failed=True, timed_out=isinstance(error, TimedOut))


def as_content(text: str, longest: int) -> str:
    """Escapes half characters, which cannot be tokenized, and drops at once what could never fit."""
    return shorten(text, longest, tail=1).encode(errors="backslashreplace").decode()
