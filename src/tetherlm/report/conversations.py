"""Splits a conversation into labelled parts, for the page and for a terminal."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tetherlm.report.formatting import content_text, shortened


class MessagePart(NamedTuple):
    label: str
    text: str
    # Put there by a tool or an environment, and not sampled from the model.
    inserted: bool


class SegmentParts(NamedTuple):
    """`context` is the request that began one of an agent's segments, and `parts` are what followed."""

    context: str
    parts: list[MessagePart]


def segment_parts(segments: object) -> list[SegmentParts]:
    listed = segments if isinstance(segments, list) else ()
    return [
        SegmentParts(shortened(transcript(one.get("prompt"), margin="")), message_parts(one.get("messages")))
        for one in listed
        if isinstance(one, Mapping)
    ]


def message_parts(messages: object) -> list[MessagePart]:
    """An assistant's reasoning, its text and each of its calls are separate parts."""
    listed = messages if isinstance(messages, list | tuple) else ()
    return [part for message in listed if isinstance(message, Mapping) for part in _parts_of(message)]


def transcript(messages: object, margin: str = "> ") -> str:
    """The parts as plain text. Each line of inserted text starts with `margin`, and no other does."""
    lines = []
    for label, text, inserted in message_parts(messages):
        start = margin if inserted else ""
        lines.append(f"{start}{' '.join(label.split())}:")
        lines += [f"{start}  {line}" for line in text.split("\n")]
    return "\n".join(lines)


def _parts_of(message: Mapping[str, object]) -> Iterator[MessagePart]:
    role, text = str(message.get("role")), shortened(content_text(message.get("content")))
    if role != "assistant":
        name = message.get("name")
        yield MessagePart(shortened(f"result of {name}") if role == "tool" and name else role, text, True)
        return
    reasoning, calls = message.get("reasoning_content"), message.get("tool_calls")
    if reasoning:
        yield MessagePart("assistant reasons", shortened(str(reasoning)), False)
    if text or not (reasoning or calls):
        yield MessagePart("assistant", text, False)
    for call in calls if isinstance(calls, list | tuple) else ():
        yield MessagePart("assistant calls", shortened(_call_text(call)), False)


def _call_text(call: object) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return str(function)
    arguments = function.get("arguments", {})
    shown = (
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    )
    return f"{function.get('name')}({shown})"
