"""Reads and checks every example, before any weight is loaded."""

import logging
from contextlib import ExitStack, closing

from tetherlm.chat.sft_encoder import SftEncoder
from tetherlm.episodes.checking import Lengths
from tetherlm.errors import InputError
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import Progress
from tetherlm.prompts.examples import ExampleColumns
from tetherlm.prompts.prompt_set import Prompt, PromptSet, load_prompts
from tetherlm.settings import SftSettings

log = logging.getLogger(__name__)


class ExampleLoader:
    """`lengths` are of all the examples that it has kept."""

    def __init__(self, settings: SftSettings, source: ModelSource, lessons: SftEncoder) -> None:
        if settings.max_length and source.limit and settings.max_length > source.limit:
            raise InputError(
                f"max_length (--max-length) is {settings.max_length:,}, "
                f"above this model's {source.limit:,}. Lower it."
            )
        self._settings, self._source, self._lessons = settings, source, lessons
        self._limit, self.lengths = settings.max_length or source.limit, Lengths()

    def load(self, examples: object, stack: ExitStack, progress: Progress) -> PromptSet:
        """`stack` closes the result."""
        loaded = load_prompts(
            examples,
            self._settings,
            accept=lambda rows: list(map(self._fits, rows)),
            on_progress=lambda rows: progress("Checking examples", rows),
            columns=ExampleColumns,
        )
        if loaded.skipped:
            log.warning(
                "Skipped %d of %d examples as too long.", loaded.skipped, loaded.skipped + len(loaded)
            )
        return stack.enter_context(closing(loaded))

    def _fits(self, example: Prompt) -> bool:
        episodes, limit = self._lessons.episodes(example, self._limit), self._limit
        sequences = [(*one.prompt_ids, *one.completion_ids) for one in episodes or ()]
        longest = max(map(len, sequences), default=0)
        if episodes is None or (limit and longest > limit):
            if self._settings.on_long_prompt == "skip":
                return False
            fix = (
                "Raise --max-length"
                if self._settings.max_length and limit != self._source.limit
                else "Split it"
            )
            count = f"{longest:,} tokens, " * bool(longest)
            raise InputError(
                f"{example.location}: the example has {count}over the limit of {limit:,} tokens, and is "
                f"never cut. {fix}, or leave such examples out with --on-long-prompt skip."
            )
        for ids in sequences:
            if max(ids) >= self._source.vocab_size:
                raise InputError(
                    f"{example.location}: the example has token {max(ids)}, which the model lacks. Use the "
                    "model's own tokenizer."
                )
            self.lengths.add(ids)
        return True
