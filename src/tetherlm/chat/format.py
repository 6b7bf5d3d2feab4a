"""Prompts to token ids: the chat template, applied once, and one BOS token at most."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.template import CHATML_TOOLS, PLACEHOLDER, ChatTemplate, Messages, Schemas
from tetherlm.chat.text_codec import TextCodec
from tetherlm.errors import InputError
from tetherlm.settings import ChatOptions, flag

log = logging.getLogger(__name__)


class DataRow(Protocol):
    """A row of a user's data, and where it stands for messages about it."""

    @property
    def prompt(self) -> str | Messages: ...
    @property
    def columns(self) -> Mapping[str, Any]: ...
    @property
    def location(self) -> str: ...


class ChatPrompt(NamedTuple):
    """A prompt, where it stands for messages about it, and the tools that the model is to be shown."""

    prompt: str | Messages
    location: str
    tools: Schemas = ()


class Rendered(NamedTuple):
    """A prompt's text, and the ids that it must open with."""

    text: str
    opening: list[int]


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: ChatOptions,
        end_ids: Collection[int] = (),
        today: datetime | None = None,
    ) -> None:
        self.codec, self._options = TextCodec(tokenizer), options
        self._bos = tokenizer.bos_token or ""
        chatting = options.chat != "off" and bool(tokenizer.chat_template)
        self.template = ChatTemplate(self.codec, options.chat_template_kwargs, today) if chatting else None
        turn_end = self.template.turn_end_id if self.template else None
        self.end_ids = tuple(sorted({*end_ids} if turn_end is None else {*end_ids, turn_end}))
        self._has_warned = False
        self.why_no_template = "chat is 'off'" if options.chat == "off" else "this model has no chat template"
        asking = [name for name in ("system_prompt", "chat_template_kwargs") if getattr(options, name)]
        if not chatting and (asking or options.chat == "on"):
            raise InputError(
                f"{flag(asking[0]) if asking else '--chat on'} needs a chat template, but "
                f"{self.why_no_template}. Drop it; --prompt-template can put text around each prompt."
            )

    def with_tools(self, row: DataRow, schemas: Schemas = ()) -> ChatPrompt:
        """The row's prompt with the tools that the model is to be shown: these, and a `tools` column's."""
        names = {schema["function"]["name"] for schema in schemas}
        described = [one for one in self._in_column(row) if one.get("function", one).get("name") not in names]
        return ChatPrompt(row.prompt, row.location, [*schemas, *described])

    def encode(self, asks: Sequence[ChatPrompt]) -> list[list[int]]:
        """An empty text gives only what the tokenizer starts every text with, which may be nothing."""
        return self.encode_rendered([self.render(ask) for ask in asks])

    def encode_rendered(self, rendered: Sequence[Rendered]) -> list[list[int]]:
        encoded = self.codec.encode([one.text for one in rendered])
        pairs = zip(encoded, rendered, strict=True)
        return [ids if ids[: len(opening)] == opening else opening + ids for ids, (_, opening) in pairs]

    def render(self, ask: ChatPrompt) -> Rendered:
        if (messages := self.as_messages(ask)) and self.template:
            return Rendered(self.template.render(messages, ask.location, ask.tools), [])
        assert isinstance(ask.prompt, str)
        opens = not self.template or self.template.frame[0].startswith(self._bos)
        return Rendered(ask.prompt, self.opening if opens else [])

    def as_messages(self, ask: ChatPrompt) -> Messages | None:
        """The conversation that the template is given, or None for text that is used as it is."""
        prompt, location, system_prompt = ask.prompt, ask.location, self._options.system_prompt
        if isinstance(prompt, str):
            if not self.template:
                return None
            if self._options.chat == "auto" and self._is_templated(prompt):
                if system_prompt or ask.tools:
                    raise InputError(
                        f"{location}: the prompt is already in the chat format, so "
                        f"{'--system-prompt' if system_prompt else 'tools'} cannot be added to it. Drop that "
                        "setting, or give the prompt as plain text or messages."
                    )
                return None
            prompt = [{"role": "user", "content": prompt}]
        elif not self.template:
            raise InputError(
                f"{location}: the prompt is a list of messages, but {self.why_no_template}. "
                "Use a chat model with --chat auto, or give the prompts as text."
            )
        if system_prompt and prompt[0]["role"] != "system":
            return [{"role": "system", "content": system_prompt}, *prompt]
        return prompt

    def _is_templated(self, text: str) -> bool:
        """Only such text holds the template's ending, as far as the reply's turn, or starts with BOS."""
        assert self.template
        marker = "\n".join(self.template.frame[1].strip().split("\n")[:2])
        return bool(marker and marker in text) or bool(self._bos and text.startswith(self._bos))

    @cached_property
    def opening(self) -> list[int]:
        """The ids that the tokenizer puts before a text. Any that it puts after would end the prompt."""
        encoded = self.codec.tokenizer(PLACEHOLDER, return_special_tokens_mask=True)
        added = encoded["special_tokens_mask"]
        return encoded["input_ids"][: added.index(0)] if 0 in added else []

    def _in_column(self, prompt: DataRow) -> list[dict[str, Any]]:
        value = prompt.columns.get("tools")
        if isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        if not value:
            return []
        functions = (
            [one.get("function", one) if isinstance(one, dict) else None for one in value]
            if isinstance(value, list)
            else [None]
        )
        if not all(isinstance(one, dict) and "name" in one for one in functions):
            problem = "it is not a list of JSON schemas"
        elif not self.as_messages(ChatPrompt(prompt.prompt, prompt.location)):
            problem = "the prompt does not go through a chat template"
        elif not self._template_shows_tools:
            problem = f"this chat template cannot show tools (--chat-template-path {CHATML_TOOLS} can)"
        else:
            return _without_gaps(value)
        if not self._has_warned:
            log.warning("%s: the model will not see the column 'tools', since %s.", prompt.location, problem)
            self._has_warned = True
        return []

    @cached_property
    def _template_shows_tools(self) -> bool:
        return bool(self.template and self.template.shows_tools())


def _without_gaps(value: Any) -> Any:
    """Arrow gives every schema every field that any has, with None for the missing ones."""
    if isinstance(value, dict):
        return {name: _without_gaps(item) for name, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
