"""Checks every prompt against the rewards and the model, before any weight is loaded."""

import logging
from dataclasses import dataclass

from tetherlm.errors import InputError
from tetherlm.models.chat import PromptEncoder
from tetherlm.models.source import ModelSource
from tetherlm.ops.tree import common_length
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.judge import Judge

log = logging.getLogger(__name__)


@dataclass
class PromptLengths:
    """In tokens: the longest of the prompts seen so far, and the start that they all share."""

    longest: int = 0
    _shared: list[int] | None = None

    @property
    def shared(self) -> int:
        return len(self._shared or ())

    def add(self, ids: list[int]) -> None:
        self.longest = max(self.longest, len(ids))
        self._shared = ids if self._shared is None else ids[: common_length(ids, self._shared)]


class PromptChecker:
    """Called on batches of rows, it raises for a bad one, and says of each other whether to keep it."""

    def __init__(
        self,
        source: ModelSource,
        encoder: PromptEncoder,
        judge: Judge,
        completion_length: int,
        skips_long: bool,
    ) -> None:
        if source.limit and completion_length >= source.limit:
            raise InputError(
                f"max_completion_length (--max-completion-length) is {completion_length}, which "
                f"leaves no room for a prompt in this model's {source.limit} tokens. Lower it."
            )
        self._source, self._encoder, self._judge = source, encoder, judge
        self._completion_length, self._skips_long = completion_length, skips_long
        self._unknown_id = getattr(source.config, "unknown_id", None)
        self.lengths = PromptLengths()

    def __call__(self, prompts: list[Prompt]) -> list[bool]:
        for prompt in prompts:
            try:
                self._judge.check_row(prompt.columns, prompt.location)
            except InputError:
                self._judge.check_columns(prompt.columns)  # A missing column is the likelier cause.
                raise
        encoded = self._encoder.encode([one.prompt for one in prompts], [one.location for one in prompts])
        return [self._fits(prompt, ids) for prompt, ids in zip(prompts, encoded, strict=True)]

    def _fits(self, prompt: Prompt, ids: list[int]) -> bool:
        problem = prompt_problem(ids, self._source, self._completion_length)
        if self._unknown_id is not None and self._unknown_id in ids:
            log.warning(
                "%s: the model does not know all of this prompt's words. Later prompts are not named.",
                prompt.location,
            )
            self._unknown_id = None
        if problem is None:
            self.lengths.add(ids)
            return True
        if not _too_long(ids, self._source, self._completion_length):
            raise InputError(f"{prompt.location}: {problem}")
        if not self._skips_long:
            raise InputError(f"{prompt.location}: {problem} --on-long-prompt skip leaves such prompts out.")
        return False


def prompt_problem(ids: list[int], source: ModelSource, max_completion_length: int) -> str | None:
    if not ids:
        return "the prompt has no tokens. Give it some text."
    if _too_long(ids, source, max_completion_length):
        return (
            f"the prompt's {len(ids):,} tokens and a completion of {max_completion_length:,} do not fit "
            f"in the model's {source.limit:,}. Shorten the prompt, or lower --max-completion-length."
        )
    if max(ids) >= source.vocab_size:
        return f"the prompt has token {max(ids)}, which the model lacks. Use the model's own tokenizer."
    return None


def _too_long(ids: list[int], source: ModelSource, max_completion_length: int) -> bool:
    return source.limit is not None and len(ids) + max_completion_length > source.limit
