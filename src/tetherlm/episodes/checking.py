"""Checks every prompt against the rewards and the model, before any weight is loaded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from tetherlm.chat.format import ChatFormat
from tetherlm.episodes.tool_set import ToolSet
from tetherlm.errors import InputError
from tetherlm.ops.tree import common_length
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.reward_set import RewardSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptLimits:
    """`context` is the most tokens in one of the model's sequences, if it has a limit."""

    context: int | None
    vocab_size: int
    completion_length: int

    def __post_init__(self) -> None:
        if self.context and self.completion_length >= self.context:
            raise InputError(
                f"max_completion_length (--max-completion-length) is {self.completion_length}, which "
                f"leaves no room for a prompt in this model's {self.context} tokens. Lower it."
            )

    def is_too_long(self, tokens: int) -> bool:
        return self.context is not None and tokens + self.completion_length > self.context

    def too_long(self, tokens: int | None) -> str:
        count = f"over {self.context:,}" if tokens is None else f"{tokens:,}"
        return (
            f"the prompt's {count} tokens and a completion of {self.completion_length:,} do not fit "
            f"in the model's {self.context:,}. Shorten the prompt, or lower --max-completion-length."
        )

    def problem(self, ids: Sequence[int]) -> str | None:
        if not ids:
            return "the prompt has no tokens. Give it some text."
        if self.is_too_long(len(ids)):
            return self.too_long(len(ids))
        if max(ids) >= self.vocab_size:
            return f"the prompt has token {max(ids)}, which the model lacks. Use the model's own tokenizer."
        return None


@dataclass
class Lengths:
    """In tokens: the longest of the sequences seen so far, and the start that they all share."""

    longest: int = 0
    _shared: Sequence[int] | None = None

    @property
    def shared(self) -> int:
        return len(self._shared or ())

    def add(self, ids: Sequence[int]) -> None:
        self.longest = max(self.longest, len(ids))
        self._shared = ids if self._shared is None else ids[: common_length(ids, self._shared)]


class PromptChecker:
    """Called on batches of rows, it raises for a bad one, and says of each other whether to keep it."""

    def __init__(
        self,
        chat: ChatFormat,
        tools: ToolSet,
        rewards: RewardSet,
        limits: PromptLimits,
        skips_long: bool,
        unknown_id: int | None,
    ) -> None:
        self._chat, self._tools, self._rewards, self._limits = chat, tools, rewards, limits
        self._skips_long, self._unknown_id = skips_long, unknown_id
        self.lengths = Lengths()

    def __call__(self, prompts: list[Prompt]) -> list[bool]:
        for prompt in prompts:
            try:
                self._rewards.check_row(prompt.columns, prompt.location)
            except InputError:
                self._rewards.check_columns(prompt.columns)  # A missing column is the likelier cause.
                raise
        chat, context = self._chat, self._limits.context
        rendered = [
            chat.render(chat.prompt_of(prompt, self._tools.schemas_for(prompt))) for prompt in prompts
        ]
        # Tokenizing the whole of a huge prompt could take more memory than training does.
        huge = [bool(context and chat.codec.surely_exceeds(one.text, context)) for one in rendered]
        encoded = iter(
            chat.encode_rendered([one for one, skip in zip(rendered, huge, strict=True) if not skip])
        )
        return [
            self._fits(prompt, None if skip else next(encoded))
            for prompt, skip in zip(prompts, huge, strict=True)
        ]

    def _fits(self, prompt: Prompt, ids: list[int] | None) -> bool:
        if ids is None or self._limits.is_too_long(len(ids)):
            if self._skips_long:
                return False
            problem = self._limits.too_long(None if ids is None else len(ids))
            raise InputError(f"{prompt.location}: {problem} --on-long-prompt skip leaves such prompts out.")
        if self._unknown_id is not None and self._unknown_id in ids:
            log.warning(
                "%s: the model does not know all of this prompt's words. Later prompts are not named.",
                prompt.location,
            )
            self._unknown_id = None
        # An environment may supply the whole prompt.
        if (ids or not self._tools.factories) and (reason := self._limits.problem(ids)):
            raise InputError(f"{prompt.location}: {reason}")
        self.lengths.add(ids)
        return True
