"""A file's bytes in chunks, decompressed if they are compressed."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tetherlm.errors import InputError
from tetherlm.readers.paths import unreadable

CHUNK_BYTES = 2**18

_COMPRESSIONS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    rb"\x1f\x8b": ("gzip", gzip.open),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": ("bzip2", bz2.open),
    rb"\xfd7zXZ\x00": ("xz", lzma.open),
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive, or an Excel or Word file. Unpack it, or save it as CSV or text",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with zstd -d",
    rb"\x1f\x8b": "compressed twice. Unpack it once",
    rb"(?s).{257}ustar[\x00 ][0 ][0\x00]": "a tar archive. Unpack it",
    rb"%PDF-\d": "a PDF file. Save it as text",
    rb"ARROW1\x00|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet or JSON Lines",
    rb"SQLite format 3\x00": "an SQLite database. Export the table as CSV",
    rb"\x80[\x02-\x05][\x95\]}(c]": "a pickle, which is never loaded. Save it as JSON Lines",
    rb"\x89PNG|\xff\xd8\xff": "an image. Pass only text files",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with git lfs pull",
}


class Unpacker(io.RawIOBase):
    """Reads a stream once, so pipes work too, and counts the bytes taken from it."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.bytes_read = 0
        self.compression: str | None = None
        self._stream, self._name = stream, name
        self._peeked = b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if self._peeked:
            data, self._peeked = self._peeked[:size], self._peeked[size:]
            return data
        try:
            data = self._stream.read(size)
        except OSError as error:
            raise unreadable(self._name, error) from None
        self.bytes_read += len(data)
        return data

    def chunks(self) -> Iterator[bytes]:
        self._peeked = self.read(CHUNK_BYTES)
        source: Any = self
        for magic, (compression, decompress) in _COMPRESSIONS.items():
            if re.match(magic, self._peeked):
                self.compression, source = compression, decompress(self)
                break
        try:
            chunk = source.read(CHUNK_BYTES)
            for magic, what in _NOT_TEXT.items():
                if re.match(magic, chunk):
                    raise InputError(f"{self._name} is {what}.")
            while chunk:
                yield chunk
                chunk = source.read(CHUNK_BYTES)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise InputError(
                f"{self._name} is a damaged or unfinished {self.compression} file ({error}). "
                "Copy or download it again."
            ) from None
