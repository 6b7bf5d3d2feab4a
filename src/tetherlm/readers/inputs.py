"""Opens a user's file as text or as records. Its content, never its name, decides the format."""

import itertools
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from tetherlm.errors import InputError, RunError
from tetherlm.readers.json_records import json_records, looks_like_json, looks_like_json_strings
from tetherlm.readers.names import ANY_PROMPT_NAME, fold
from tetherlm.readers.parquet import looks_like_parquet, parquet_records
from tetherlm.readers.paths import STANDARD_INPUT, open_file
from tetherlm.readers.records import LocatedRecords, Record
from tetherlm.readers.streams import FileStream, split_lines
from tetherlm.readers.table_layout import TableLayout, find_table
from tetherlm.readers.tables import table_records

logger = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 2**15
_DOCUMENT = re.compile(r"\s*(<!doctype html|<html[\s>]|<\?xml |\{\\rtf)", re.IGNORECASE)


class InputFile:
    """An open file, which can be read once, through either `text` or `records`."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None, columns: Sequence[str]) -> None:
        self.name = name
        self._stream = stream
        self._prompt_names = (
            ANY_PROMPT_NAME | {fold(column.split(".")[0]) for column in columns} | set(map(fold, columns))
        )
        self._file = FileStream(stream, name)
        self._parquet_bytes_read = 0
        self._is_parquet = looks_like_parquet(self._file.head)
        text = iter(()) if self._is_parquet else self._file.text(encoding)
        self._head = next(text, "")
        self._text: Iterator[str] = itertools.chain([self._head] if self._head else [], text)

    @property
    def bytes_read(self) -> int:
        """How far reading has come, out of the file's size on disk."""
        return max(self._file.bytes_read, self._parquet_bytes_read)

    @cached_property
    def holds_records(self) -> bool:
        """Whether this is Parquet, JSON or a table with a header, and not running text."""
        return (
            self._is_parquet or looks_like_json(self._head) or bool(self._table and self._table.header_line)
        )

    def first_records(self, count: int) -> list[Record]:
        """It only looks ahead, so all can still be read. It ends early at one that cannot be."""
        if self._is_parquet:  # That can only be read as records, and may come through a pipe.
            return [{"text": ""}]
        self._text, kept = itertools.tee(self._text)
        found: list[Record] = []
        with suppress(InputError):
            found.extend(record for _, record in itertools.islice(self.records(), count))
        self._text = kept
        return found

    def text(self) -> Iterator[str]:
        if self._is_parquet:
            raise InputError(f"{self.name} is a Parquet file of records, not text. Give a text file.")
        return self._text

    def records(self) -> LocatedRecords:
        """(location, record) pairs. Plain text gives {"prompt": line} for each line that is not blank."""
        if self._is_parquet:
            return self._parquet_records()
        if looks_like_json(self._head):
            return json_records(self._text, self.name, self._prompt_names)
        if _DOCUMENT.match(self._head):
            raise InputError(
                f"{self.name} is an HTML, XML or RTF document. Save it as CSV, JSON Lines or plain text."
            )
        lines = split_lines(self._text, self.name)
        if not self.holds_records and looks_like_json_strings([*filter(str.strip, self._sample_lines)]):
            return json_records(self._text, self.name, self._prompt_names)
        if self._table:
            return table_records(lines, self.name, self._table)
        return self._line_records(lines)

    @cached_property
    def _sample_lines(self) -> list[str]:
        lines = self._head[:_SAMPLE_CHARACTERS].split("\n")
        return lines[:-1] if len(self._head) > _SAMPLE_CHARACTERS else lines

    @cached_property
    def _table(self) -> TableLayout | None:
        return find_table(self._sample_lines, self._prompt_names)

    def _line_records(self, lines: Iterator[str]) -> LocatedRecords:
        if self._head.strip() and re.search(r"\.([ct]sv|jsonl?|ya?ml)(\.|$)", Path(self.name).name.lower()):
            logger.warning("%s has no header and is not JSON, so each whole line is a prompt.", self.name)
        for number, line in enumerate(lines, 1):
            # Byte-order marks are left between files that were joined.
            if (prompt := line.lstrip("\ufeff").rstrip(" \t")).strip():
                yield f"{self.name}, line {number}", {"prompt": prompt}

    def _parquet_records(self) -> LocatedRecords:
        if self._stream.seekable() and not self._file.is_compressed:
            size = self._stream.seek(0, os.SEEK_END)

            def advance(share: float) -> None:
                self._parquet_bytes_read = round(share * size)

            yield from parquet_records(self._stream, self.name, advance)
            return
        # Parquet's index is at its end, which a pipe or a compressed stream cannot jump to.
        try:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(self._file.content, copy)
                copy.flush()
                yield from parquet_records(copy, self.name, lambda share: None)
        except OSError as error:
            raise RunError(
                f"Cannot unpack {self.name} into {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to a folder that has some."
            ) from None


@contextmanager
def open_input(
    path: str | os.PathLike[str], encoding: str | None = None, *, columns: Sequence[str] = ()
) -> Iterator[InputFile]:
    """Open a file, or standard input for "-". A line that names one of `columns` is a header."""
    name = os.fspath(path)
    if name == STANDARD_INPUT:
        yield InputFile(sys.stdin.buffer, "standard input", encoding, columns)
        return
    with open_file(name) as stream:
        # A name that is not UTF-8 could be neither stored nor printed.
        yield InputFile(stream, os.fsencode(name).decode(errors="backslashreplace"), encoding, columns)
