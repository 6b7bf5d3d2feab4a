"""Prompts from any source: checked once, kept in a temporary store, and served in shuffled batches."""

import itertools
import logging
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tetherlm.corpus.corpus import Corpus, is_store, open_corpus
from tetherlm.corpus.ingest import spool_records
from tetherlm.errors import InputError
from tetherlm.prompts.columns import Columns, named_columns
from tetherlm.readers import open_input, python_records
from tetherlm.readers.addresses import redact
from tetherlm.readers.messages import Message
from tetherlm.readers.objects import check_rows
from tetherlm.readers.paths import STANDARD_INPUT, existing_path
from tetherlm.readers.records import LocatedRecords, Record
from tetherlm.settings import ColumnOptions

logger = logging.getLogger(__name__)

MAX_COLUMNS = 1000
_MOST_NAMED = 10
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**22


@dataclass(slots=True)
class Prompt:
    row: int  # from 0, counting the source's records, skipped ones too
    location: str  # for messages: "train.jsonl, line 3"
    prompt: str | list[Message]  # before any chat template
    columns: Record  # every other column, and "answer" if one was found


Accept = Callable[[list[Prompt]], list[bool]]
Located = tuple[int, str, Record]


class PromptSet:
    """Checked prompts. Each has all of `column_names`, with None where its record had no value."""

    def __init__(self, corpus: Corpus, skipped: int, column_names: list[str]) -> None:
        self.fingerprint: str = corpus.fingerprint
        self.skipped = skipped
        self.column_names = column_names
        self._corpus = corpus
        self._records = corpus.records().located()
        self._batches: Sequence[list[Located]] = ()
        self._batches_key: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Prompt]:
        return map(self._prompt, self._records.in_order())

    def batch(self, size: int, *, seed: int, epoch: int, start: int) -> list[Prompt]:
        """`size` prompts from position `start` of this epoch's shuffled order; fewer at the epoch's end."""
        if start >= len(self):
            return []
        # Consecutive steps share one sequence of batches, and so its loaded buffer.
        index, offset = divmod(start, size)
        if self._batches_key != (size, seed, epoch, offset):
            self._batches = self._records.batches(size, seed=seed, epoch=epoch, start=offset)
            self._batches_key = size, seed, epoch, offset
        return [self._prompt(located) for located in self._batches[index]]

    def close(self) -> None:
        self._corpus.close()

    def _prompt(self, located: Located) -> Prompt:
        _, location, record = located
        columns = dict.fromkeys(self.column_names) | record["columns"]
        return Prompt(record["row"], location, record["prompt"], columns)


def files_in(source: Any) -> list[str]:
    """The files or stores that a source names. There are none if it holds the rows themselves."""
    names = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        return []
    # A list of strings may be the prompts. One name of a file among its first says that it is not.
    is_named = names is not source or any(map(_names_a_file, names[:_BATCH_ROWS]))
    return list(map(os.fspath, names)) if is_named else []


def _names_a_file(name: str | os.PathLike[str]) -> bool:
    # `Path.is_file` would raise for a long text.
    return isinstance(name, os.PathLike) or ("." in name and os.path.isfile(name))  # noqa: PTH113


def check_source(source: Any) -> None:
    """Refuses a source that does not exist or cannot hold prompts, without reading it."""
    if not (files := files_in(source)):
        check_rows(source)
    for name in files:
        if name != STANDARD_INPUT and not is_store(name) and Path(existing_path(name)).is_dir():
            raise InputError(f"{name} is a folder, but not a corpus store. Name the files in it.")


def load_prompts(
    source: Any,
    options: ColumnOptions,
    *,
    accept: Accept,
    on_progress: Callable[[int], None] | None = None,
    may_be_empty: bool = False,
    columns: type[Columns] = Columns,
) -> PromptSet:
    """Reads and checks every row of files, stores, a list or a `datasets.Dataset`.

    `accept` sees the rows in batches. It raises `InputError` for a bad one, or returns False to skip it.
    Prompts `may_be_empty`, or have no column, where an environment adds to them.
    """
    check_source(source)
    loading = _Loading(options, may_be_empty, columns, accept, on_progress)
    with closing(loading.stored_rows(files_in(source) or [source])) as rows:
        corpus = spool_records(rows)
    return PromptSet(corpus, loading.skipped, list(loading.column_names))


@contextmanager
def _open_records(source: Any, options: ColumnOptions) -> Iterator[LocatedRecords]:
    if not isinstance(source, str | os.PathLike):
        yield python_records(source)
    elif (name := os.fspath(source)) != STANDARD_INPUT and is_store(name):
        with closing(open_corpus(name)) as corpus:
            if corpus.kind != "records":
                raise InputError(
                    f"{redact(name)} holds tokens, not prompts. Pass the file of prompts itself, "
                    "or ingest a JSON Lines, CSV or Parquet file with no --tokenizer."
                )
            yield ((location, record) for _, location, record in corpus.records().located().in_order())
    else:
        with open_input(name, options.encoding, columns=named_columns(options)) as opened:
            yield opened.records()


@dataclass
class _Loading:
    """One pass over the sources, and what it has learned so far."""

    options: ColumnOptions
    may_be_empty: bool
    kind: type[Columns]
    accept: Accept
    on_progress: Callable[[int], None] | None
    rows: int = 0
    skipped: int = 0
    left_out: int = 0
    first_left_out: list[str] = field(default_factory=list)
    column_names: dict[str, None] = field(default_factory=dict)

    def stored_rows(self, sources: list[Any]) -> Generator[tuple[str, Record], None, None]:
        names = [redact(one) if isinstance(one, str) else f"The {type(one).__name__}" for one in sources]
        for name, source in zip(names, sources, strict=True):
            with _open_records(source, self.options) as records:
                yield from self._rows_of(name, records)
        name, noun = ", ".join(names), self.kind.noun
        if self.left_out == self.rows:
            raise InputError(f"{name} has only rows {self.kind.left_out}, so nothing is left to learn.")
        if self.left_out:
            named = "; ".join(self.first_left_out) + " and others" * (self.left_out > _MOST_NAMED)
            count = f"{self.left_out:,} of {self.rows:,} rows"
            logger.warning("Left out %s, %s: %s.", count, self.kind.left_out, named)
        if self.skipped + self.left_out == self.rows:
            raise InputError(
                f"{name}: all {self.skipped:,} {noun} were skipped as too long. Shorten them, or "
                f"{'raise --max-length' if self.kind.learns_answer else 'lower --max-completion-length'}."
            )

    def _rows_of(self, name: str, records: LocatedRecords) -> LocatedRecords:
        """Each source has its own choice of columns."""
        first_row, columns = self.rows, None
        while batch := _next_batch(records):
            columns = columns or self.kind(batch, self.options, self.may_be_empty)
            prompts = []
            for row, (location, record) in enumerate(batch, self.rows):
                if columns.leaves_out(location, record):
                    self.left_out += 1
                    self.first_left_out += [location] * (self.left_out <= _MOST_NAMED)
                else:
                    prompts.append(Prompt(row, location, *columns.split(location, record)))
            columns.look_for_unseen_text(batch)
            self._give_all_columns(prompts)
            if self.rows == first_row and any(prompt.prompt or prompt.columns for prompt in prompts):
                logger.info("%s: %s.", name, columns.describe("answer" in self.column_names))
            self.rows += len(batch)
            kept = [prompt for prompt, keep in zip(prompts, self.accept(prompts), strict=True) if keep]
            self.skipped += len(prompts) - len(kept)
            yield from self._stored(kept)
            if self.on_progress:
                self.on_progress(self.rows)
        if self.rows == first_row:
            raise InputError(f"{name} holds no {self.kind.noun}. Add at least one.")

    def _give_all_columns(self, prompts: list[Prompt]) -> None:
        names = self.column_names
        for prompt in prompts:
            if not prompt.columns.keys() <= names.keys():
                names |= dict.fromkeys(prompt.columns)
                if len(names) > MAX_COLUMNS:
                    raise InputError(
                        f"{prompt.location}: the rows so far have over {MAX_COLUMNS:,} different columns. "
                        "Remove those that no reward needs."
                    )
        for prompt in prompts:
            if len(prompt.columns) < len(names):
                prompt.columns = names | prompt.columns

    def _stored(self, prompts: list[Prompt]) -> LocatedRecords:
        # Sorted and without gaps, so that the fingerprint does not depend on how the columns were saved.
        names = sorted(self.column_names)
        for prompt in prompts:
            columns = {name: value for name in names if (value := prompt.columns[name]) is not None}
            yield prompt.location, {"row": prompt.row, "prompt": prompt.prompt, "columns": columns}


def _next_batch(records: LocatedRecords) -> list[tuple[str, Record]]:
    """Some records: fewer when they are large, so that a batch's memory is bounded."""
    batch, size = [], 0
    for located in itertools.islice(records, _BATCH_ROWS):
        batch.append(located)
        size += _size(located[1])
        if size > _BATCH_CHARACTERS:
            break
    return batch


def _size(values: Record | list[Any]) -> int:
    size = 0
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict | list):
            size += _size(value)
    return size + 16 * len(values)
