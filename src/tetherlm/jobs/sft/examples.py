"""Reads and checks every example, before any weight is loaded."""

import logging
import pickle
import tempfile
from array import array
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import IO, NamedTuple

from tetherlm.chat.format import ChatFormat
from tetherlm.episodes.checking import Lengths
from tetherlm.errors import InputError
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode
from tetherlm.progress import Progress
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.prompt_set import Prompt, PromptSet, load_prompts
from tetherlm.settings import SftSettings

log = logging.getLogger(__name__)


class EpisodeFile:
    """Each row's episodes, on disk, so that no example is tokenized twice."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, array("q")

    def add(self, row: int, episodes: list[Episode]) -> None:
        """Rows come in order, and all of them before any is read. Some may be missing."""
        self._offsets.extend([self._file.tell()] * (row + 1 - len(self._offsets)))
        pickle.dump(episodes, self._file)

    def read(self, rows: Iterable[Prompt]) -> list[Episode]:
        episodes = []
        for example in rows:
            self._file.seek(self._offsets[example.row])
            episodes += pickle.load(self._file)
        return episodes


class Examples(NamedTuple):
    rows: PromptSet
    episodes: EpisodeFile


class ExampleLoader:
    """`lengths` are of all the examples that it has kept."""

    def __init__(self, settings: SftSettings, source: ModelSource, chat: ChatFormat) -> None:
        if settings.max_length and source.limit and settings.max_length > source.limit:
            raise InputError(
                f"max_length (--max-length) is {settings.max_length:,}, "
                f"above this model's {source.limit:,}. Lower it."
            )
        self._settings, self._source, self._chat = settings, source, chat
        self._limit, self.lengths = settings.max_length or source.limit, Lengths()

    def load(
        self, examples: object, columns: type[Columns], stack: ExitStack, progress: Progress
    ) -> Examples:
        """`stack` closes the result."""
        file = EpisodeFile(stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        loaded = load_prompts(
            examples,
            self._settings,
            accept=lambda rows: [self._encode(row, file) for row in rows],
            on_progress=lambda rows: progress("Checking examples", rows),
            columns=columns,
        )
        if loaded.skipped:
            total = loaded.skipped + len(loaded)
            log.warning("Skipped %d of %d examples as too long.", loaded.skipped, total)
        return Examples(stack.enter_context(closing(loaded)), file)

    def _encode(self, example: Prompt, file: EpisodeFile) -> bool:
        """Says whether the example is kept."""
        episodes, limit = self._chat.episodes(example, self._limit), self._limit
        sequences = [(*one.prompt_ids, *one.completion_ids) for one in episodes or ()]
        longest = max(map(len, sequences), default=0)
        if episodes is None or (limit and longest > limit):
            if self._settings.on_long_prompt == "skip":
                return False
            can_raise = self._settings.max_length and limit != self._source.limit
            fix = "Raise --max-length" if can_raise else "Split it"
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
        file.add(example.row, episodes)
        return True
