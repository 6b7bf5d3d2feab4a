"""Prompts and rewards, checked against each other and against the model before any weight is loaded."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tetherlm.errors import InputError
from tetherlm.models.chat import PromptEncoder
from tetherlm.models.source import ModelSource
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt, PromptSet, load_prompts
from tetherlm.rewards.judge import Judge, RewardBatch, Scores
from tetherlm.settings import TaskOptions

log = logging.getLogger(__name__)


class Task:
    def __init__(self, options: TaskOptions, judge: Judge, source: ModelSource) -> None:
        self.options, self.judge, self.source = options, judge, source
        self._encoder = PromptEncoder(source.tokenizer, options)
        self.longest_prompt = 0
        self._unknown_id = getattr(source.config, "unknown_id", None)
        if source.limit and options.max_completion_length >= source.limit:
            raise InputError(
                f"max_completion_length (--max-completion-length) is {options.max_completion_length}, which "
                f"leaves no room for a prompt in this model's {source.limit} tokens. Lower it."
            )

    def load(self, prompts: Any, progress: Progress) -> PromptSet:
        """Reads and checks every row."""
        loaded = load_prompts(
            prompts,
            self.options,
            accept=self._accept,
            on_progress=lambda rows: progress("Checking prompts", rows),
        )
        try:
            self.judge.check_columns(loaded.column_names)
        except InputError:
            loaded.close()
            raise
        if loaded.skipped:
            log.warning("Skipped %d of %d prompts as too long.", loaded.skipped, loaded.skipped + len(loaded))
        return loaded

    def encode(self, prompts: list[Prompt]) -> list[list[int]]:
        return self._encoder.encode([one.prompt for one in prompts], [one.location for one in prompts])

    def score(self, batch: RewardBatch, key: int) -> Scores:
        """A reward that draws random numbers gets them from `key`, so that a resumed run repeats them."""
        with _seeded(key % 2**32):
            return self.judge(batch)

    def _accept(self, prompts: list[Prompt]) -> list[bool]:
        for prompt in prompts:
            try:
                self.judge.check_row(prompt.columns, prompt.location)
            except InputError:
                self.judge.check_columns(prompt.columns)  # A missing column is the likelier cause.
                raise
        return [self._fits(prompt, ids) for prompt, ids in zip(prompts, self.encode(prompts), strict=True)]

    def _fits(self, prompt: Prompt, ids: list[int]) -> bool:
        problem = prompt_problem(ids, self.source, self.options.max_completion_length)
        if self._unknown_id is not None and self._unknown_id in ids:
            log.warning(
                "%s: the model does not know all of this prompt's words. Later prompts are not named.",
                prompt.location,
            )
            self._unknown_id = None
        if problem is None:
            self.longest_prompt = max(self.longest_prompt, len(ids))
            return True
        if not _too_long(ids, self.source, self.options.max_completion_length):
            raise InputError(f"{prompt.location}: {problem}")
        if self.options.on_long_prompt == "stop":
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


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
