"""Prompts to token ids: the chat template, applied once, and one BOS token at most."""

from functools import cached_property
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from tetherlm.errors import InputError
from tetherlm.settings import ChatOptions, flag

Messages = list[dict[str, Any]]

_PLACEHOLDER = "placeholder"


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: ChatOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._chatting = options.chat != "off" and bool(tokenizer.chat_template)
        self._why_not = "chat is 'off'" if options.chat == "off" else "this model has no chat template"
        asking = [name for name in ("system_prompt", "chat_template_kwargs") if getattr(options, name)]
        if not self._chatting and (asking or options.chat == "on"):
            raise InputError(
                f"{flag(asking[0]) if asking else '--chat on'} needs a chat template, but {self._why_not}. "
                "Drop it; --prompt-template can put text around each prompt."
            )

    def encode(self, prompts: list[str | Messages], locations: list[str]) -> list[list[int]]:
        """An empty text gives only what the tokenizer starts every text with, which may be nothing."""
        if not prompts:
            return []
        rendered = [self._render(*pair) for pair in zip(prompts, locations, strict=True)]
        encoded = self._tokenizer([text for text, _ in rendered], add_special_tokens=False, verbose=False)
        return [
            ids if ids[: len(opening)] == opening else opening + ids
            for ids, (_, opening) in zip(encoded["input_ids"], rendered, strict=True)
        ]

    def _render(self, prompt: str | Messages, location: str) -> tuple[str, list[int]]:
        """The text, and the ids that it must open with."""
        if isinstance(prompt, str):
            if not self._chatting:
                return prompt, self._opening
            if self._options.chat == "auto" and self._is_templated(prompt):
                if self._options.system_prompt:
                    raise InputError(
                        f"{location}: the prompt is already in the chat format, so --system-prompt cannot be "
                        "added to it. Drop that setting, or give the prompt as plain text or messages."
                    )
                return prompt, self._opening if self._frame[0].startswith(self._bos) else []
            prompt = [{"role": "user", "content": prompt}]
        elif not self._chatting:
            raise InputError(
                f"{location}: the prompt is a list of messages, but {self._why_not}. "
                "Use a chat model with --chat auto, or give the prompts as text."
            )
        if self._options.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self._options.system_prompt}, *prompt]
        return self._apply_template(prompt, location), []

    def _apply_template(self, messages: Messages, location: str) -> str:
        variables = self._options.chat_template_kwargs or {}
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"{location}: the model's chat template failed: {error}. Check the roles and their order, "
                "--system-prompt and --chat-template-kwargs."
            ) from error

    def _is_templated(self, text: str) -> bool:
        return any(marker in text for marker in self._markers) or bool(
            self._bos and text.startswith(self._bos)
        )

    @property
    def _bos(self) -> str:
        return self._tokenizer.bos_token or ""

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template puts before and after one user message."""
        rendered = self._apply_template([{"role": "user", "content": _PLACEHOLDER}], "A trial prompt")
        before, _, after = rendered.rpartition(_PLACEHOLDER)
        return before, after

    @cached_property
    def _markers(self) -> list[str]:
        """Text that only a templated prompt holds: the template's ending, as far as the reply's turn."""
        ending = self._frame[1].strip()
        turn = "\n".join(ending.split("\n")[:2])
        return [turn] if turn else []

    @cached_property
    def _opening(self) -> list[int]:
        """The ids that the tokenizer puts before a text. Any that it puts after would end the prompt."""
        encoded = self._tokenizer(_PLACEHOLDER, return_special_tokens_mask=True)
        added = encoded["special_tokens_mask"]
        return encoded["input_ids"][: added.index(0)] if 0 in added else []
