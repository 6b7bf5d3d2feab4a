"""A row's prompt with the job's tools."""

from typing import NamedTuple

from tetherlm.chat.format import ChatFormat, ChatPrompt
from tetherlm.episodes.tool_set import ToolSet
from tetherlm.prompts.prompt_set import Prompt


class PromptBuilder(NamedTuple):
    encoder: ChatFormat
    tool_set: ToolSet

    def ask(self, prompt: Prompt) -> ChatPrompt:
        return self.encoder.with_tools(prompt, self.tool_set.schemas_for(prompt))
