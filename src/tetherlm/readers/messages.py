"""Conversations in their several spellings, as the role and content messages that chat templates take."""

import ast
import json
import re
import warnings
from contextlib import suppress
from itertools import pairwise
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.names import fold
from tetherlm.readers.records import json_value, too_deep
from tetherlm.text import excerpt

Message = dict[str, Any]

_CALL_ROLE = "function_call"  # ShareGPT's turn whose text is the call, as JSON
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
    _CALL_ROLE: "assistant",
}
# Other fields are notes for people, which no chat template reads.
FIELDS = {
    **{name: name for name in ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")},
    "from": "role",
    "value": "content",
}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("thinking", "reasoning"), "reasoning_content"),
    **dict.fromkeys(("function_call", "function_calls"), "tool_calls"),
}
# The fields with which trainers mark a turn as one to learn or not.
_WEIGHTS = ("weight", "loss", "train", "training", "loss_mask", "step_loss_mask", "loss_weight")
_SAVED_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def messages_in_text(text: str, location: str) -> Any:
    """The list in a cell that holds a conversation as JSON, or as pandas prints one; else None."""
    if not _SAVED_AS_TEXT.fullmatch(text):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # about unknown escapes
                turns = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return json_value(turns, location)
    raise InputError(
        f"{location}: {excerpt(text)} looks like chat messages, but is not JSON. Write it with json.dumps."
    )


def read_messages(turns: list[Any], location: str, with_weights: bool = False) -> list[Message]:
    """`with_weights` gives `"weight": 0` to each assistant turn that is marked as not to be learned."""
    _refuse_tree(turns, location)
    messages = []
    for number, turn in enumerate(turns, 1):
        where = f"{location}: message {number}"
        messages.append(message := _message(turn, where))
        if with_weights and message["role"] == "assistant" and not _is_learned(turn, where):
            message["weight"] = 0
    return messages


def read_history(value: object, location: str) -> list[Message]:
    """From pairs of texts or from messages, as context only. Any other value is no conversation."""
    turns = parse_json(value, location)
    if not isinstance(turns, list):
        return []
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in turns):
        roles = ("user", "assistant")
        turns = [{"role": roles[side], "content": pair[side]} for pair in turns for side in (0, 1)]
    messages = read_messages(turns, f"{location}: history") if any(map(role_of, turns)) else []
    return [message | {"weight": 0} for message in messages]


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """One tool call or several, as values or as JSON text, in the shape that chat templates take."""
    calls, read = parse_json(value, where) or [], []
    for call in calls if isinstance(calls, list) else [calls]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        fields = function if isinstance(function, dict) else {}
        given = fields.get("arguments") or fields.get("parameters") or {}
        # A null in JSON text is meant. Anywhere else it may be Arrow's padding.
        arguments = parse_json(given if isinstance(value, str) else without_nulls(given), where)
        if not isinstance(fields.get("name"), str) or not isinstance(arguments, dict):
            raise InputError(
                f"{where} is a function call, but holds {excerpt(call)}. "
                'Write the call as JSON: {"name": "add", "arguments": {"a": 1}}.'
            )
        read.append({"type": "function", "function": {"name": fields["name"], "arguments": arguments}})
        if call.get("id"):
            read[-1]["id"] = str(call["id"])
    return read


def parse_json(value: Any, where: str) -> Any:
    """What JSON text holds. Any other value is returned as it is."""
    try:
        return json_value(json.loads(value), where) if isinstance(value, str) else value
    except RecursionError:
        raise too_deep(where) from None
    except ValueError:
        return value


def without_nulls(value: Any) -> Any:
    """Arrow gives every dict in a column every field that any has, with None for the missing ones."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def truth_of(value: object) -> bool | None:
    """What a flag says, be it a boolean, 0 or 1, or their text. None for any other value."""
    text = str(value).strip().lower()
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text))
    return {"false": False, "true": True}.get(text)


def as_list(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def role_of(value: object) -> str | None:
    """The role, if `value` is a message."""
    return _ROLES.get(fold(str(value.get("role") or value.get("from")))) if isinstance(value, dict) else None


def _message(turn: Any, where: str) -> Message:
    fields = turn if isinstance(turn, dict) else {}
    # Arrow gives every message every field that any has, with None for the missing ones.
    message = {
        name: value
        for key, value in fields.items()
        if value is not None and (name := FIELDS.get(key) or FIELDS.get(fold(key)))
    }
    for key, value in fields.items():
        name = _OTHER_SPELLINGS.get(fold(key))
        if name and not message.get(name) and value is not True and without_nulls(value):
            message[name] = value
    if "reasoning_content" in message:
        message["reasoning_content"] = _text(message["reasoning_content"] or "", where)
    if message.get("tool_calls") or message.get("reasoning_content"):
        message.setdefault("content", "")
    if "role" not in message or "content" not in message:
        raise InputError(f'{where} is {excerpt(turn)}. Write {{"role": "user", "content": "..."}}.')
    role = _ROLES.get(given_role := fold(str(message["role"])))
    if role is None:
        raise InputError(
            f"{where} has the role {excerpt(message['role'])}. Use system, user, assistant or tool."
        )
    if given_role == _CALL_ROLE:
        calls = read_calls(message["content"], where)
        # Calls with null arguments stay text, so that those are not taken for padding.
        return {
            "role": role,
            "content": "",
            "tool_calls": calls if calls == without_nulls(calls) else message["content"],
        }
    return {**message, "role": role, "content": _text(message["content"], where)}


def _is_learned(turn: dict[str, Any], where: str) -> bool:
    marks = {name: value for name, value in turn.items() if fold(name) in _WEIGHTS and value is not None}
    for name, value in marks.items():
        if truth_of(value) is None:
            raise InputError(
                f"{where} has the {name} {excerpt(value)}, but a turn is learned whole or not at all. "
                "Write 0 or 1."
            )
    return all(map(truth_of, marks.values()))


def _refuse_tree(turns: list[Any], location: str) -> None:
    for earlier, turn in pairwise(turn for turn in turns if isinstance(turn, dict)):
        if turn.get("parent_id") not in (None, earlier.get("id"), earlier.get("message_id")):
            raise InputError(
                f"{location}: by their parent_id these messages form a tree, not one conversation. "
                "Write each branch as a row of its own."
            )


def _text(content: Any, where: str) -> str:
    if type(content) in (str, int, float):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts = [_text_of_part(part) if isinstance(part, dict) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise InputError(f"{where} holds {excerpt(part)}, which is not text. Prompts can only be text.")
    return "".join(map(str, texts))


def _text_of_part(part: dict[str, Any]) -> object:
    # An image's address may be under `value` too, so there the part must say that it is text.
    is_under_value = part.get("text") is None and part.get("type") == "text"
    return part.get("value" if is_under_value else "text")
