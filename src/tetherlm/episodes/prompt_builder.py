"""A row's prompt with the tools that the model is to be shown: the job's, and a `tools` column's."""

import json
import logging
from contextlib import suppress
from functools import cached_property
from typing import Any

from tetherlm.chat.prompt_encoder import ChatPrompt, PromptEncoder
from tetherlm.chat.template import CHATML_TOOLS
from tetherlm.episodes.tool_set import ToolSet
from tetherlm.prompts.prompt_set import Prompt

log = logging.getLogger(__name__)


class PromptBuilder:
    def __init__(self, encoder: PromptEncoder, tool_set: ToolSet) -> None:
        self.encoder, self.tool_set = encoder, tool_set
        self._has_warned = False

    def ask(self, prompt: Prompt) -> ChatPrompt:
        schemas = self.tool_set.schemas_for(prompt)
        names = {schema["function"]["name"] for schema in schemas}
        described = [
            one for one in self._in_column(prompt) if one.get("function", one).get("name") not in names
        ]
        return ChatPrompt(prompt.prompt, prompt.location, [*schemas, *described])

    def _in_column(self, prompt: Prompt) -> list[dict[str, Any]]:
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
        elif not self.encoder.as_messages(ChatPrompt(prompt.prompt, prompt.location)):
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
        return bool(self.encoder.template and self.encoder.template.shows_tools())


def _without_gaps(value: Any) -> Any:
    """Arrow gives every schema every field that any has, with None for the missing ones."""
    if isinstance(value, dict):
        return {name: _without_gaps(item) for name, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
