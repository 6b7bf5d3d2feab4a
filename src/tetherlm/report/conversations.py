"""An episode's messages as turns to read, for the page and for a terminal."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tetherlm.report.wording import content_text, shortened


class Turn(NamedTuple):
    label: str
    text: str
    # Put there by a tool or an environment, and not sampled from the model.
    inserted: bool


def turns(messages: object) -> list[Turn]:
    """An assistant's reasoning, its text and each of its calls are turns of their own."""
    listed = messages if isinstance(messages, list | tuple) else ()
    return [turn for message in listed if isinstance(message, Mapping) for turn in _turns_of(message)]


def transcript(messages: object) -> str:
    """The turns as plain text. Each line of inserted text starts with ">", and no other line does."""
    lines = []
    for label, text, inserted in turns(messages):
        margin = "> " if inserted else ""
        lines.append(f"{margin}{' '.join(label.split())}:")
        lines += [f"{margin}  {line}" for line in text.split("\n")]
    return "\n".join(lines)


def _turns_of(message: Mapping[str, object]) -> Iterator[Turn]:
    role, text = str(message.get("role")), shortened(content_text(message.get("content")))
    if role != "assistant":
        name = message.get("name")
        yield Turn(shortened(f"result of {name}") if role == "tool" and name else role, text, True)
        return
    reasoning, calls = message.get("reasoning_content"), message.get("tool_calls")
    if reasoning:
        yield Turn("assistant reasons", shortened(str(reasoning)), False)
    if text or not (reasoning or calls):
        yield Turn("assistant", text, False)
    for call in calls if isinstance(calls, list | tuple) else ():
        yield Turn("assistant calls", shortened(_call_text(call)), False)


def _call_text(call: object) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return str(function)
    arguments = function.get("arguments", {})
    shown = (
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    )
    return f"{function.get('name')}({shown})"
