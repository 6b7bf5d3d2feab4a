"""Bytes to text: strictly decoded, with no byte-order mark, and with \\n ending every line."""

import codecs
import io
import logging
from collections.abc import Iterable, Iterator

from tetherlm.errors import InputError
from tetherlm.readers.records import MAX_RECORD_SIZE, too_large
from tetherlm.readers.unpacking import CHUNK_BYTES, Unpacked
from tetherlm.text import excerpt

logger = logging.getLogger(__name__)

_UNICODE = ["utf_8", "utf_16", "utf_32"]
_UNMARKED_UNICODE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_NAME_THE_ENCODING = "Name its encoding, as in --encoding cp1252 or --encoding gbk, or save it as UTF-8."
# Undecodable bytes become a character that no text holds, so that the error can give their line.
_UNDECODABLE = "\udcff"
codecs.register_error("tetherlm.mark", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]
# Runs of zeros, as in a binary or half-written file, and ISO-2022-JP's escape are valid UTF-8 too.
_NOT_TEXT = (_UNDECODABLE, "\0" * 16, "\x1b$B")


def decode(source: Unpacked, name: str, encoding: str | None, fix: str = _NAME_THE_ENCODING) -> Iterator[str]:
    """The text in chunks. `fix` replaces the advice to use --encoding, where that does not apply."""
    encoding = _choose_encoding(source.head, name, encoding)
    reader, line = io.TextIOWrapper(source.content, encoding, "tetherlm.mark"), 1
    try:
        text = reader.read(CHUNK_BYTES).lstrip("\ufeff")
        while text:
            if places := [place for sign in _NOT_TEXT if (place := text.find(sign)) >= 0]:
                *lines, before = text[: min(places)].split("\n")
                raise InputError(
                    f"{name}, line {line + len(lines)}: the bytes after {excerpt(before[-30:])} are not "
                    f"{encoding.upper()} text. {fix} It may also be binary, damaged or cut short."
                )
            yield text
            line, text = line + text.count("\n"), reader.read(CHUNK_BYTES)
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding.upper()} text ({error}). {fix}") from None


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


def _choose_encoding(head: bytes, name: str, given: str | None) -> str:
    """The one that a byte-order mark declares, else the one given, else the Unicode encoding that fits."""
    import charset_normalizer

    if len(head) == CHUNK_BYTES:  # Two ASCII bytes at a multiple of four are never inside a character.
        head = head[: next((at for at in range(len(head) - 4, 0, -4) if head[at : at + 2].isascii()), None)]
    # Almost any bytes can be read as UTF-16, but real text in it has zero bytes.
    candidates = _UNICODE + _UNMARKED_UNICODE * (head.count(0) > 1)
    # The usual threshold gives up on text that is mostly digits and punctuation, as tables are.
    match = charset_normalizer.from_bytes(head, cp_isolation=candidates, threshold=2.0).best()
    found = codecs.lookup(match.encoding if match else "utf-8").name
    if given is None:
        return found
    given = _codec_name(given)
    if match and (match.bom or found.startswith(given)):
        return found
    if match and (not head.isascii() or found != "utf-8"):
        logger.warning("%s is read as %s, as --encoding says, but it is also valid %s.", name, given, found)
    return given


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, such as hex
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise InputError(
            f"encoding (--encoding) is {encoding!r}, which is no text encoding. "
            "Give a name such as cp1252, latin-1, shift_jis or gb18030."
        ) from None
