"""Reads the files or strings of an ingest, and reports progress."""

import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tetherlm.corpus.documents import BATCH_CHARACTERS
from tetherlm.corpus.folder import is_store_file
from tetherlm.errors import InputError
from tetherlm.readers import InputFile, expand_paths, open_input
from tetherlm.readers.names import ANY_PROMPT_NAME, fold
from tetherlm.readers.records import Record, refuse_surrogates
from tetherlm.text import listed

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
OnProgress = Callable[[int, int | None], None]  # Bytes done, and their total if it is known.


class FileSource:
    """Opens each file once and in turn, since any of them may be a pipe.

    As text, each record with a column `text` is a document, unless it `reads_raw` the file's characters.
    """

    def __init__(
        self, files: Files, encoding: str | None, on_progress: OnProgress | None, reads_raw: bool = False
    ) -> None:
        self._reads_raw = reads_raw
        named = [files] if isinstance(files, str | os.PathLike) else files
        # A store may lie inside the folder that is ingested.
        paths = [path for path in expand_paths(named) if not is_store_file(Path(path).name)]
        if not paths:
            raise InputError("there is nothing to ingest. Name a file or a folder, or - for standard input.")
        self._on_progress, self._total, self._done = on_progress, _total_size(paths), 0
        self._opened = self._open_each(paths, encoding)
        self._first: InputFile | None = None

    def holds_records(self) -> bool:
        """Whether the first file holds records."""
        self._first = self._first or next(self._opened)
        return self._first.holds_records

    def texts(self, refuse_records: bool) -> Iterator[Iterator[str]]:
        for opened in self._inputs():
            if refuse_records and opened.holds_records:
                raise InputError(
                    f"{opened.name} holds records, and this corpus is text. Ingest it into another store, "
                    "or set tokenizer to read it as text."
                )
            first = opened.first_records(2) if opened.holds_records and not self._reads_raw else []
            names = {fold(name) for record in first for name in record}
            if "text" in names:
                records = self._with_progress(opened, opened.records())
                yield from (_chunks(_text_of(*located)) for located in records)
            elif len(first) > 1 or not ANY_PROMPT_NAME.isdisjoint(names):
                raise InputError(
                    f"{opened.name} holds records with no column 'text', only {listed(list(first[0]))}. Call "
                    "the documents' column 'text', or leave the file out. To learn chats or answers, use "
                    "`tetherlm sft`."
                )
            else:  # A lone object, such as a config among source files, is no data set.
                yield self._with_progress(opened, opened.text())

    def records(self, refuse_text: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        for opened in self._inputs():
            rows = self._with_progress(opened, opened.records())
            if refuse_text and not opened.holds_records and next(rows, None):
                raise InputError(
                    f"{opened.name} is plain text, and the files before it hold records. Name only the files "
                    "of records, or set tokenizer to read them all as text."
                )
            yield from rows

    def close(self) -> None:
        self._opened.close()

    def _inputs(self) -> Iterator[InputFile]:
        return chain([self._first] if self._first else [], self._opened)

    def _open_each(self, paths: Sequence[str], encoding: str | None) -> Generator[InputFile, None, None]:
        for path in paths:
            with open_input(path, encoding) as opened:
                yield opened
                self._done += opened.bytes_read
            if self._on_progress:
                self._on_progress(self._done, self._total)

    def _with_progress(self, opened: InputFile, items: Iterator[Any]) -> Iterator[Any]:
        reported = 0
        for item in items:
            yield item
            if self._on_progress and opened.bytes_read != reported:
                reported = opened.bytes_read
                self._on_progress(self._done + reported, self._total)


def _text_of(location: str, record: Record) -> str:
    text = next((value for name, value in record.items() if fold(name) == "text"), None)
    if not isinstance(text, str):
        raise InputError(f"{location}: column 'text' holds no text. Fill it in, or remove the row.")
    return text


def _chunks(text: str) -> Iterator[str]:
    return (text[start : start + BATCH_CHARACTERS] for start in range(0, len(text), BATCH_CHARACTERS))


def _total_size(paths: Sequence[str]) -> int | None:
    if "-" in paths:
        return None
    files = [Path(path).stat() for path in paths]
    return sum(file.st_size for file in files) if all(stat.S_ISREG(file.st_mode) for file in files) else None


def string_sources(texts: Iterable[str], on_progress: OnProgress | None) -> Iterator[Iterator[str]]:
    done = 0

    def chunks(index: int, text: str) -> Iterator[str]:
        nonlocal done
        for chunk in _chunks(text):
            done += len(refuse_surrogates(chunk, f"texts[{index}]").encode())
            yield chunk
            if on_progress:
                on_progress(done, None)

    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"texts[{index}] is a {type(text).__name__}. Each document must be a string.")
        yield chunks(index, text)
