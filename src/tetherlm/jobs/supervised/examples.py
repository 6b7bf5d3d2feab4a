"""Reads and checks every example, before any weight is loaded."""

import logging
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import IO, NamedTuple

from tetherlm.episodes.checking import Lengths
from tetherlm.errors import InputError
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode
from tetherlm.progress import Progress
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.prompt_set import Prompt, PromptSet, load_prompts
from tetherlm.settings import ExampleOptions

log = logging.getLogger(__name__)

# The episodes of each of a row's replies: one in `sft`, and the chosen and the rejected in `dpo`.
Replies = list[list[Episode]]
# It may give None for a row that is surely over the limit of tokens.
Encode = Callable[[Prompt, int | None], Replies | None]


class EpisodeFile:
    """Each row's episodes, on disk, so that no example is tokenized twice."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, array("q")

    def add(self, row: int, replies: Replies) -> None:
        """Rows come in order, and all of them before any is read. Some may be missing."""
        self._offsets.extend([self._file.tell()] * (row + 1 - len(self._offsets)))
        pickle.dump(replies, self._file)

    def read(self, example: Prompt) -> Replies:
        self._file.seek(self._offsets[example.row])
        return pickle.load(self._file)


class Examples(NamedTuple):
    rows: PromptSet
    episodes: EpisodeFile

    @property
    def identity(self) -> dict[str, object]:
        """What an evaluation says of the rows that it used."""
        return {"prompts": len(self.rows), "prompts_fingerprint": self.rows.fingerprint}

    def in_batches(self, size: int) -> Iterator[list[Replies]]:
        remaining = map(self.episodes.read, self.rows)
        while batch := list(islice(remaining, size)):
            yield batch


class ExampleLoader:
    """`lengths` are of all the examples that it has kept."""

    def __init__(self, settings: ExampleOptions, source: ModelSource, encode: Encode) -> None:
        if settings.max_length and source.limit and settings.max_length > source.limit:
            raise InputError(
                f"max_length (--max-length) is {settings.max_length:,}, "
                f"above this model's {source.limit:,}. Lower it."
            )
        self._settings, self._source, self._encode = settings, source, encode
        self._limit, self.lengths = settings.max_length or source.limit, Lengths()

    def load(
        self, examples: object, columns: type[Columns], stack: ExitStack, progress: Progress
    ) -> Examples:
        """`stack` closes the result."""
        file = EpisodeFile(stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        loaded = load_prompts(
            examples,
            self._settings,
            accept=lambda rows: [self._add(row, file) for row in rows],
            on_progress=lambda rows: progress("Checking examples", rows),
            columns=columns,
        )
        if loaded.skipped:
            total = loaded.skipped + len(loaded)
            log.warning("Skipped %d of %d %s as too long.", loaded.skipped, total, columns.noun)
        return Examples(stack.enter_context(closing(loaded)), file)

    def _add(self, example: Prompt, file: EpisodeFile) -> bool:
        """Says whether the example is kept."""
        replies, limit = self._encode(example, self._limit), self._limit
        sequences = [(*one.prompt_ids, *one.completion_ids) for reply in replies or () for one in reply]
        longest = max(map(len, sequences), default=0)
        if replies is None or (limit and longest > limit):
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
        file.add(example.row, replies)
        return True
