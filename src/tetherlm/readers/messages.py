"""Conversations in their several spellings, as the role and content messages that chat templates take."""

import ast
import json
import re
import warnings
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.names import fold
from tetherlm.readers.records import json_value
from tetherlm.text import excerpt

Message = dict[str, Any]

_CALL_ROLE = "function_call"  # ShareGPT's turn whose text is the call, as JSON
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    _CALL_ROLE: "assistant",
}
# Other fields are notes for people, which no chat template reads.
_FIELDS = {
    **{name: name for name in ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")},
    "from": "role",
    "value": "content",
}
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


def read_messages(turns: list[Any], location: str) -> list[Message]:
    return [_message(turn, f"{location}: message {number}") for number, turn in enumerate(turns, 1)]


def role_of(value: object) -> str | None:
    """The role, if `value` is a message."""
    return _ROLES.get(fold(str(value.get("role") or value.get("from")))) if isinstance(value, dict) else None


def _message(turn: Any, where: str) -> Message:
    fields = turn if isinstance(turn, dict) else {}
    # Arrow gives every message every field that any has, with None for the missing ones.
    message = {
        name: value
        for key, value in fields.items()
        if value is not None and (name := _FIELDS.get(key) or _FIELDS.get(fold(key)))
    }
    if message.get("tool_calls"):
        message.setdefault("content", "")
    if "role" not in message or "content" not in message:
        raise InputError(f'{where} is {excerpt(turn)}. Write {{"role": "user", "content": "..."}}.')
    role = _ROLES.get(given_role := fold(str(message["role"])))
    if role is None:
        raise InputError(
            f"{where} has the role {excerpt(message['role'])}. Use system, user, assistant or tool."
        )
    if given_role == _CALL_ROLE:
        return {"role": role, "content": "", "tool_calls": _tool_calls(message["content"], where)}
    return {**message, "role": role, "content": _text(message["content"], where)}


def _tool_calls(content: Any, where: str) -> list[dict[str, Any]]:
    """One call or a list of them, in the shape that transformers' chat templates take."""

    def parsed(value: Any) -> Any:
        return json_value(json.loads(value), where) if isinstance(value, str) else value

    try:
        calls = parsed(content)
        functions = [
            {"name": call["name"], "arguments": parsed(call.get("arguments") or call.get("parameters") or {})}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        functions = []
    if not functions or not all(isinstance(function["arguments"], dict) for function in functions):
        raise InputError(
            f"{where} is a function call, but holds {excerpt(content)}. "
            'Write the call as JSON: {"name": "add", "arguments": {"a": 1}}.'
        )
    return [{"type": "function", "function": function} for function in functions]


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
