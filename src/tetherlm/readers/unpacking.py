"""A file's bytes, decompressed if they are compressed."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from tetherlm.errors import InputError
from tetherlm.readers.paths import unreadable
from tetherlm.text import first_line

CHUNK_BYTES = 2**18

_NOT_TEXT = {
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


class Unpacked:
    """Reads a stream once, so pipes work too. `head` is the start of `content`, which is still unread."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        from xopen import xopen

        def damaged(error: Exception) -> InputError:
            return InputError(
                f"{name} is a damaged or unfinished compressed file ({first_line(error)}). "
                "Copy or download it again."
            )

        # Since this has no name, xopen goes by the content and not by a file's ending.
        self._on_disk = _WatchedStream(stream, partial(unreadable, name))
        packed = io.BufferedReader(self._on_disk, CHUNK_BYTES)
        unpacked = xopen(packed, "rb", threads=0)
        self.is_compressed = unpacked is not packed
        self.content = io.BufferedReader(_WatchedStream(unpacked, damaged), CHUNK_BYTES)
        self.head = self.content.peek()
        for magic, what in _NOT_TEXT.items():
            if re.match(magic, self.head):
                raise InputError(f"{name} is {what}.")

    @property
    def bytes_read(self) -> int:
        return self._on_disk.count


class _WatchedStream(io.RawIOBase):
    """Counts the bytes read from a stream, and puts its errors in our words."""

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
