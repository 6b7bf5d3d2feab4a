"""Between two of the model's turns: reading the calls in one, and the tokens that lead to the next."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

from tetherlm.chat.template import CHATML_TOOLS, PLACEHOLDER, ChatTemplate, Message, Messages, Schemas
from tetherlm.errors import InputError

_NAME, _KEY = "a_trial_tool", "a_trial_key"
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "Text."}},
    "required": [],
}
_SCHEMAS = [
    {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}
]
_TAG = r"<[^<>\s]+>"
# A call as a template renders it, or as its instructions to the model describe it.
_JSON_IN_TAGS = re.compile(rf'({_TAG})\s*\{{"name":[^\n]*"arguments":[^\n]*\}}\s*({_TAG})')
_XML_PARAMETERS = re.compile(
    rf"({_TAG})\s*<function={_NAME}>\s*<parameter={_KEY}>.*?</function>\s*({_TAG})", re.DOTALL
)
_BARE_JSON = re.compile(rf'\{{"name": "{_NAME}", "(\w+)": \{{')
# The parser needs only the opening of the turn that it reads.
_CONTEXT_TOKENS = 64
_FIX = f"Pass --chat-template-path {CHATML_TOOLS}, and teach the model that format with `tetherlm sft`."


class Turns:
    """The token stream is only ever appended to: no earlier turn is rendered or tokenized again."""

    def __init__(self, template: ChatTemplate, end_ids: Collection[int]) -> None:
        self._template, self._codec, self._end_ids = template, template.codec, end_ids
        self._ends = "|".join(re.escape(template.tokenizer.decode([one])) for one in end_ids) or "(?!)"

    def check(self, with_tools: bool, with_replies: bool) -> None:
        """Refuses a template that cannot carry such conversations."""
        if with_tools and not self._template.shows_tools():
            raise InputError(f"This model's chat template cannot show tools. {_FIX}")
        trials = [("a tool's result", {"role": "tool", "name": _NAME})] * with_tools
        for what, message in trials + [("a user's reply", {"role": "user"})] * with_replies:
            if "a_trial_text" not in self._from_end_token([message | {"content": "a_trial_text"}], "A trial"):
                raise InputError(
                    f"This model's chat template cannot show {what} after a turn's end token. {_FIX}"
                )
        if with_tools:
            _ = self._call_format

    def message(self, ids: Sequence[int], context: Sequence[int], tools: Schemas) -> Message | None:
        """The turn `ids` with its `tool_calls` and `reasoning_content`, or None if it does not parse."""
        try:
            parsed = self._codec.tokenizer.parse_response(
                list(ids), self._call_format, prefix=list(context[-_CONTEXT_TOKENS:]), tools=list(tools)
            )
            for function in (call["function"] for call in parsed.get("tool_calls") or ()):
                function["arguments"] = {} if function.get("arguments") is None else function["arguments"]
                if not isinstance(function["name"], str):
                    return None
        except (
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
            RecursionError,
        ):  # A model may write anything.
            return None
        ending = self._codec.tokenizer.decode(ids[-1:]) if ids[-1] in self._end_ids else ""
        return parsed | {"content": (parsed.get("content") or "").removesuffix(ending)}

    def inserted(self, messages: Messages, location: str, system: Messages) -> list[int]:
        """What follows a turn's end token: these tool results or this reply, and the next turn's opening.

        The `system` message can change that opening, as SmolLM3's /no_think does.
        """
        # With the end token, so that what follows is tokenized as it is in the middle of a text.
        return self._codec.encode([self._from_end_token(messages, location, system)])[0][1:]

    def _from_end_token(self, messages: Messages, location: str, system: Sequence[Message] = ()) -> str:
        is_result = messages[0]["role"] == "tool"
        turn = _calling(messages[0]["name"]) if is_result and self._renders_calls else _saying()
        text = self._after_question([turn, *messages], location, system=system)
        found = re.search(f"{PLACEHOLDER}.*?({self._ends})", text, re.DOTALL)
        return text[found.start(1) :] if found else ""

    def _after_question(
        self,
        messages: Messages,
        location: str = "A trial",
        for_reply: bool = True,
        system: Sequence[Message] = (),
    ) -> str:
        conversation = [*system, {"role": "user", "content": "a_trial_question"}, *messages]
        has_calls = any(one["role"] == "tool" or "tool_calls" in one for one in messages)
        text = self._template.render(conversation, location, _SCHEMAS * has_calls, for_reply)
        return text.partition("a_trial_question")[2]

    @cached_property
    def _renders_calls(self) -> bool:
        """Some templates leave the calls to the turn's text, and only describe their form."""
        return PLACEHOLDER in self._after_question([_calling(_NAME)], for_reply=False)

    @cached_property
    def _call_format(self) -> dict[str, object]:
        """A response template for `parse_response`: the tokenizer's own, or one learnt from a call."""
        if own := getattr(self._codec.tokenizer, "response_template", None):
            return own
        rendered = self._after_question([_calling(_NAME)], for_reply=False)
        if not self._renders_calls:
            rendered = self._template.render([{"role": "user", "content": "?"}], "A trial", _SCHEMAS)
        content: dict[str, object] = {"close_pattern": rf"(?:{self._ends})\s*", "content": "text"}
        named = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
        calls: dict[str, object]
        if found := _XML_PARAMETERS.search(rendered):
            each = r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"
            calls = {
                "open_pattern": rf"{re.escape(found[1])}\s*<function=(?P<name>[^>\n]+)>",
                "close_pattern": rf"{re.escape(found[2])}\s*",
                "content": "xml-inline",
                "content_args": {"tag_pattern": each, "value_parser": {"name": "text"}},
                "transform": named,
            }
        elif (found := _JSON_IN_TAGS.search(rendered)) and found[1] in found[2].replace("/", ""):
            calls = {
                "open_pattern": rf"\n?{re.escape(found[1])}",
                "close_pattern": rf"{re.escape(found[2])}\s*",
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            }
            content["content_args"] = {"strip": False}
        elif found := _BARE_JSON.search(rendered):
            calls = {
                "open_pattern": rf'\{{"name":\s*"(?P<name>[^"]+)",\s*"{found[1]}":\s*',
                "close_pattern": rf"\}}\s*(?:{self._ends})\s*",
                "content": "json",
                "transform": named,
            }
        else:
            raise InputError(
                "This model writes tool calls in a format that is neither JSON nor XML parameters, and its "
                f"tokenizer has no response_template that reads them. Give it one, or: {_FIX}"
            )
        thinking = {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"}
        # What opens a reply, from the line after the one that ends the user's turn.
        opening = self._template.frame[1].partition("<think>")[0]
        return {
            "defaults": {"role": "assistant"},
            "start_anchor": re.sub(r"^.*\n(?=.)", "", opening) or PLACEHOLDER,
            "fields": {
                "reasoning_content": thinking,
                "tool_calls": calls | {"repeats": True},
                "content": content,
            },
        }


def _saying() -> Message:
    return {"role": "assistant", "content": PLACEHOLDER}


def _calling(name: str) -> Message:
    function = {"name": name, "arguments": {_KEY: PLACEHOLDER}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
