"""Streams a file's content: its bytes, decompressed if need be, and their text."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

from tetherlm.errors import InputError
from tetherlm.readers.paths import unreadable
from tetherlm.readers.records import MAX_RECORD_SIZE, too_large
from tetherlm.text import excerpt, first_line

CHUNK_BYTES = 2**18

_BINARY_FORMATS = {
    rb"PK\x03\x04": "a zip archive, or an Excel or Word file. Unpack it, or save it as CSV or text",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    rb"\x1f\x8b": "compressed twice. Unpack it once",
    rb"(?s).{257}ustar[\x00 ][0 ][0\x00]": "a tar archive. Unpack it",
    rb"%PDF-\d": "a PDF file. Save it as text",
    rb"ARROW1\x00|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet or JSON Lines",
    rb"SQLite format 3\x00": "an SQLite database. Export the table as CSV",
    rb"\x80[\x02-\x05][\x95\]}(c]": "a pickle, which is never loaded. Save it as JSON Lines",
    rb"\x89PNG|\xff\xd8\xff": "an image. Pass only text files",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with git lfs pull",
}
# Only Unicode is recognised, because a wrong guess at any other encoding would go unnoticed.
_WITH_BOM = ["utf-8-sig", "utf-16", "utf-32"]
_UNICODE = [*_WITH_BOM, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
# Undecodable bytes become a character that no text holds, so that the error can give their line.
_UNDECODABLE = "\udcff"
codecs.register_error("tetherlm.mark", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]
_ZERO_BYTES = re.compile(r"(?s)\0(?:.?\0){15}")  # A binary or half-written file can be valid UTF-8.
_ENCODING_FIX = "Save it as UTF-8, or name a data file's encoding, as in --encoding cp1252 or --encoding gbk."


class FileStream:
    """Reads a stream once, so pipes work too. `head` is the start of `content`, which is still unread."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        from xopen import xopen

        def damaged(error: Exception) -> InputError:
            return InputError(
                f"{name} is a damaged or unfinished compressed file ({first_line(error)}). "
                "Copy or download it again."
            )

        self._name = name
        # Since this has no name, xopen goes by the content and not by a file's ending.
        self._on_disk = _CountingStream(stream, partial(unreadable, name))
        packed = io.BufferedReader(self._on_disk, CHUNK_BYTES)
        unpacked = xopen(packed, "rb", threads=0)
        self.is_compressed = unpacked is not packed
        self.content = io.BufferedReader(_CountingStream(unpacked, damaged), CHUNK_BYTES)
        self.head = self.content.peek()
        for magic, what in _BINARY_FORMATS.items():
            if re.match(magic, self.head):
                raise InputError(f"{name} is {what}.")

    @property
    def bytes_read(self) -> int:
        return self._on_disk.count

    def text(self, encoding: str | None = None) -> Iterator[str]:
        """The text in chunks, with \\n ending every line. A byte-order mark overrides `encoding`."""
        import chardet

        found = chardet.detect(
            self.head,
            include_encodings=_WITH_BOM if encoding else _UNICODE,
            no_match_encoding=None,
            empty_input_encoding=None,
            compat_names=False,
        )
        encoding, line = found["encoding"] or encoding or "utf-8", 1
        try:
            reader = io.TextIOWrapper(self.content, encoding, "tetherlm.mark")
            while text := reader.read(CHUNK_BYTES):
                if _UNDECODABLE in text or _ZERO_BYTES.search(text):
                    *lines, before = _ZERO_BYTES.split(text)[0].partition(_UNDECODABLE)[0].split("\n")
                    raise InputError(
                        f"{self._name}, line {line + len(lines)}: the bytes after {excerpt(before[-30:])} "
                        f"are not {encoding.upper()} text. {_ENCODING_FIX} "
                        "It may also be binary, damaged or cut short."
                    )
                yield text
                line += text.count("\n")
        except (LookupError, UnicodeError) as error:
            raise InputError(f"Cannot read {self._name} as {encoding!r} ({error}). {_ENCODING_FIX}") from None


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Lines without their ends. Only \\n ends one: U+2028 and form feeds belong to the text."""
    count, unfinished = 0, ""
    for chunk in chunks:
        lines = chunk.split("\n")
        lines[0] = unfinished + lines[0]
        if len(lines[0]) > MAX_RECORD_SIZE:
            raise too_large(f"{name}, line {count + 1}")
        unfinished = lines.pop()
        count += len(lines)
        yield from lines
    if unfinished := unfinished.removesuffix("\x1a"):  # DOS's end-of-file mark
        yield unfinished


class _CountingStream(io.RawIOBase):
    """Counts the bytes read from a stream, and turns its errors into `InputError`."""

    def __init__(self, stream: IO[bytes], explain: Callable[[Exception], InputError]) -> None:
        self.count = 0
        self._stream, self._explain = stream, explain

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except InputError:
            raise
        except Exception as error:  # Each decompressor has an error class of its own.
            raise self._explain(error) from None
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)
