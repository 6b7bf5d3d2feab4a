"""Conversations and tools in the one shape that the rest of this package works on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tetherlm.errors import InputError
from tetherlm.readers.messages import parse_json, read_calls, read_history, without_nulls
from tetherlm.readers.names import SYSTEM_NAMES, TOOLS_NAMES
from tetherlm.text import excerpt

Message = dict[str, Any]
Messages = list[Message]
Schemas = Sequence[Mapping[str, Any]]

SYSTEM_ROLES = ("system", "developer")
_TAGGED_RESULT = re.compile("<tool_response>(.*?)</tool_response>", re.DOTALL)
# Mistral's templates take no other id.
_NINE_CHARACTERS = re.compile("[a-zA-Z0-9]{9}")


class ChatPrompt(NamedTuple):
    """A prompt, with all else that the chat template is given. Errors about it start with `location`."""

    prompt: str | Messages
    location: str
    tools: Schemas = ()
    # A row's `chat_template_kwargs`.
    variables: Mapping[str, Any] = {}
    # The messages from a row's `system` and `history` columns.
    earlier: Sequence[Message] = ()
    # Whether a final assistant turn is the start of the reply, or a whole turn that a new one follows.
    may_continue: bool = True


def is_unfinished(messages: Messages) -> bool:
    """Whether a prompt ends in the start of a reply, which the model is to continue."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def link_calls(messages: Messages, location: str, short_ids: bool = False) -> Messages:
    """Gives each call a dict of arguments and an id, and each result its call's name and id."""
    linked, count = [], 0
    unanswered: list[tuple[str | None, Message]] = []
    for number, given in enumerate(messages, 1):
        message = {name: value for name, value in given.items() if name != "tool_calls"}
        if calls := read_calls(given.get("tool_calls"), f"{location}: message {number}"):
            message["tool_calls"] = calls
            unanswered = [(call.get("id"), call) for call in calls]
            for call in calls:
                count += 1
                if "id" not in call or (short_ids and not _NINE_CHARACTERS.fullmatch(call["id"])):
                    call["id"] = f"call{count:05d}"
        elif message["role"] in ("tool", "function", "ipython"):
            message["role"] = "tool"
            if unanswered:
                answered = max(unanswered, key=lambda pair: _likeness(given, *pair))
                unanswered.remove(answered)
                message.setdefault("name", answered[1]["function"]["name"])
                message["tool_call_id"] = answered[1]["id"]
        linked.append(message)
    return linked


def _likeness(result: Message, given_id: str | None, call: Message) -> tuple[bool, bool]:
    return given_id == str(result.get("tool_call_id")), call["function"]["name"] == result.get("name")


def untagged(messages: Messages) -> Messages:
    """Reads the results and calls that Hermes' data holds as tagged text, which a template tags itself."""
    if not any(map(_tagged_results, messages)):
        return messages
    read = []
    for message in messages:
        content, *calls = message["content"].replace("</tool_call>", "").split("<tool_call>")
        if message["role"] == "assistant" and calls and not message.get("tool_calls"):
            read.append(message | {"content": content.strip(), "tool_calls": f"[{','.join(calls)}]"})
        else:
            read += [message | {"content": result} for result in _tagged_results(message)] or [message]
    return read


def _tagged_results(message: Message) -> list[str]:
    pieces = _TAGGED_RESULT.split(message["content"]) if message["role"] == "tool" else []
    return [] if "".join(pieces[::2]).strip() else [result.strip() for result in pieces[1::2]]


def earlier_messages(prompt: Messages, columns: Mapping[str, Any], location: str) -> Messages:
    """From a row's system and history columns, less what the prompt holds, as by --prompt-template."""
    first, history = prompt[0], read_history(columns.get("history"), location)
    text = "".join(message["content"] for message in prompt)
    earlier = [] if all(message["content"] in text for message in history) else history
    system = next((columns[name] for name in SYSTEM_NAMES if isinstance(columns.get(name), str)), "")
    if system.strip() in first["content"]:
        return earlier
    if first["role"] in SYSTEM_ROLES:
        raise InputError(
            f"{location}: the system column differs from the system message. Remove one of them."
        )
    return [{"role": "system", "content": system}, *earlier]


def read_tools(columns: Mapping[str, Any], first_text: str, location: str) -> list[dict[str, Any]]:
    """A row's JSON schemas in OpenAI's shape. There are none if its first message lists them already."""
    # A column of `functions` is as likely to hold code, so there it takes parameters to make a schema.
    names = [name for name in TOOLS_NAMES if name != "functions" or "parameters" in str(columns.get(name))]
    parsed = parse_json(next(filter(None, map(columns.get, names)), None), location)
    tools = [parse_json(tool, location) for tool in (parsed if isinstance(parsed, list) else [parsed])]
    if not any(str(tool).lstrip().startswith(("{", "[")) for tool in tools):
        return []  # Bare names are for a reward or an environment.
    schemas: list[dict[str, Any]] = []
    for tool in without_nulls(tools):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name") or None, str):
            raise InputError(
                f"{location}: the tool {excerpt(tool)} is not a JSON schema with a name. Correct it, or "
                "rename the column if the model is not to see it."
            )
        if parameters := parse_json(function.get("parameters"), location):
            # xLAM's data lists the parameters with no object around them.
            is_bare = isinstance(parameters, dict) and all(isinstance(p, dict) for p in parameters.values())
            is_bare = is_bare and "properties" not in parameters
            function["parameters"] = {"type": "object", "properties": parameters} if is_bare else parameters
        schemas.append(tool if "function" in tool else {"type": "function", "function": function})
    listed = re.findall(r"""["']name["']:\s*["']([^"']+)""", first_text)
    return [] if all(one["function"]["name"] in listed for one in schemas) else schemas
