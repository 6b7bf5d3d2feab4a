"""A model's chat template: conversations to ids, with every message's text kept as text."""

import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from importlib import resources
from typing import Any

import jinja2
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tetherlm.chat.text_codec import Guard, TextCodec
from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.text import first_line

log = logging.getLogger(__name__)

Message = dict[str, Any]
Messages = list[Message]
Schemas = Sequence[Mapping[str, Any]]

CHATML_TOOLS = "chatml-tools"
# Stands for a message's text in a trial conversation.
PLACEHOLDER = "placeholder"
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ChatTemplate:
    """`variables` go to the template. One that prints the date gets `today`, which a resumed run repeats."""

    def __init__(
        self,
        codec: TextCodec,
        variables: Mapping[str, object] | None = None,
        today: datetime | None = None,
    ) -> None:
        self.codec, self.tokenizer = codec, codec.tokenizer
        self._variables, self._today = dict(variables or {}), today or datetime.now()
        self._has_warned = False

    def render(
        self,
        messages: Messages,
        location: str,
        tools: Schemas = (),
        for_reply: bool = True,
        continues: bool | None = None,
    ) -> str:
        """Text for `TextCodec.encode`. By default a reply `continues` a final assistant turn."""
        guarded = [self._guarded(message, location) for message in messages]
        continues = for_reply and self.continues(messages) if continues is None else continues
        return self._apply(
            guarded,
            location,
            tools,
            add_generation_prompt=for_reply and not continues,
            continue_final_message=continues,
        )

    @staticmethod
    def continues(messages: Messages) -> bool:
        return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What the template puts before one user message, and from its end to the start of the reply."""
        rendered = self._apply(
            [{"role": "user", "content": PLACEHOLDER}], "A trial prompt", (), add_generation_prompt=True
        )
        before, _, after = rendered.rpartition(PLACEHOLDER)
        return before, after

    @cached_property
    def turn_end_id(self) -> int | None:
        """The special token that closes an assistant's turn, if one does."""
        _, found, after = self._exchange.rpartition(PLACEHOLDER)
        ending = max(filter(after.lstrip().startswith, self.codec.special_texts), key=len, default=None)
        return self.tokenizer.convert_tokens_to_ids(ending) if found and ending else None

    def shows_tools(self) -> bool:
        tool = {"name": "a_trial_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        trial = [{"role": "user", "content": "?"}]
        return "a_trial_tool" in self.render(
            trial, "A trial with tools", [{"type": "function", "function": tool}]
        )

    @cached_property
    def _exchange(self) -> str:
        trial = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}]
        try:
            return self._apply(trial, "A trial conversation", ())
        except InputError:
            return ""  # It can still render prompts.

    @cached_property
    def _guards(self) -> tuple[Guard, Guard]:
        """For a user's or a tool's text, and for the rest, which may hold tags such as [THINK]."""
        every, own = self.codec.special_texts, (self.tokenizer.eos_token, self.tokenizer.bos_token)
        return Guard(every), Guard([text for text in every if text in self._exchange or text in own])

    def _guarded(self, message: Message, location: str) -> Message:
        guarded = self._guards[message["role"] in ("system", "assistant")](message)
        if guarded != message and not self._has_warned:
            log.warning(
                "%s: a message holds the text of a special token, which stays text. To pass text that is "
                "templated already, give it as a string, with --chat off. Later messages are not named.",
                location,
            )
            self._has_warned = True
        return guarded  # type: ignore[return-value]

    def _apply(self, messages: Messages, location: str, tools: Schemas, **options: bool) -> str:
        variables = self._variables | ({"tools": list(tools)} if tools else {})
        try:
            # transformers passes no function to a template, so the dates are written into its text.
            text = self.tokenizer.get_chat_template(variables.get("chat_template"), variables.get("tools"))
            variables["chat_template"] = _DATE.sub(lambda call: repr(self._today.strftime(call[2])), text)
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"{location}: the model's chat template failed: {error}. Check the roles and their order, "
                "--system-prompt and --chat-template-kwargs."
            ) from error


def read_template(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """The template that `chat_template_path` names, for a model with this tokenizer."""
    if name == CHATML_TOOLS:
        text = resources.files("tetherlm.chat").joinpath(f"templates/{name}.jinja").read_text()
        if "<|im_end|>" in tokenizer.get_vocab():
            return text
        if not tokenizer.eos_token:
            raise InputError(
                f"{name} needs a token that ends a turn, and this tokenizer has none. Set its eos_token."
            )
        # A turn must end on a token that the model has.
        return text.replace("'<|im_end|>\\n'", "eos_token + '\\n'")
    fix = f"Give a Jinja file, a model's name or folder, or {CHATML_TOOLS}."
    try:
        path = expand_home(name)
        is_file = path.is_file() or path.suffix in (".jinja", ".j2")
        template = (
            path.read_text(encoding="utf-8-sig")
            if is_file
            else AutoTokenizer.from_pretrained(path if path.is_dir() else name).get_chat_template()
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = first_line(error)
        raise InputError(f"chat_template_path (--chat-template-path) is {name!r}: {reason}. {fix}") from error
    if "messages" not in template:
        raise InputError(
            f"chat_template_path (--chat-template-path) is {name!r}, which uses no messages. {fix}"
        )
    return template
