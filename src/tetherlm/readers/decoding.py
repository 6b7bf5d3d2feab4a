"""Bytes to text: strictly decoded, with no byte-order mark, and with \\n ending every line."""

import codecs
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from tetherlm.errors import InputError
from tetherlm.readers.records import MAX_RECORD_SIZE, too_large
from tetherlm.text import excerpt

logger = logging.getLogger(__name__)

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_ZEROS = "\0" * 16
_ISO_2022_JP = re.compile(rb"\x1b\$[B@]")
_COMMON_ENCODINGS = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "koi8_r"),
    *("cp932", "euc_jp", "gb18030", "big5", "cp949", "mac_roman"),
]


def decode(chunks: Iterable[bytes], name: str, encoding: str | None, fix: str | None = None) -> Iterator[str]:
    """Text for chunks of bytes, of which the first must be large enough to show the encoding.

    `fix` replaces the advice to use --encoding, for files to which that does not apply.
    """
    chunks = iter(chunks)
    head = next(chunks, b"")
    encoding = _choose_encoding(head, name, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, at_start = 1, True
    # One --encoding covers every file of a command, and legacy codecs would garble UTF-8 with no error.
    # The first text that is not ASCII shows which it is, however far into the file that comes.
    may_be_utf_8 = not encoding.startswith("utf")
    for chunk in itertools.chain([head], chunks, [None]):
        if may_be_utf_8 and chunk and not (_try_decode(chunk, "utf-8") or "").isascii():
            logger.warning("%s is UTF-8, so it is read as that and not as %s.", name, encoding)
            encoding, decoder, may_be_utf_8 = "utf-8", codecs.getincrementaldecoder("utf-8")(), False
        try:
            text = newlines.decode(decoder.decode(chunk or b"", chunk is None), chunk is None)
        except UnicodeDecodeError as error:
            before = newlines.decode(error.object[: error.start].decode(encoding, "replace"), True)
            line += before.count("\n")
            raise InputError(f"{name}, line {line}: {_why_undecodable(error, encoding, fix)}") from None
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding} text ({error}). Check --encoding.") from None
        may_be_utf_8 = may_be_utf_8 and text.isascii()
        if "\0" in text and (zeros := text.find(_ZEROS)) >= 0:
            line += text.count("\n", 0, zeros)
            raise InputError(
                f"{name}, line {line}: a run of zero bytes, as in a binary file or one that was not fully "
                "written. Pass a text file, or copy this one again."
            )
        if at_start:
            text = text.lstrip("\ufeff")
        if text:
            line, at_start = line + text.count("\n"), False
            yield text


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
    if given is not None:
        given = _codec_name(given)
    for encoding in _MARKED:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if not (given or "").endswith(("-8", "-le", "-be")) and (wide := _unmarked_wide_encoding(head)):
        return wide
    if given in ("utf-16", "utf-32"):
        return f"{given}-le"
    if given is None:
        if head.isascii() and _ISO_2022_JP.search(head):
            raise InputError(f"{name} looks like ISO-2022-JP text. Pass --encoding iso2022_jp.")
        return "utf-8"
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


def _try_decode(data: bytes, encoding: str) -> str | None:
    """The text of `data`, which may stop in the middle of a character."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError:
        return None


def _unmarked_wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if that explains the zero bytes: in those, ASCII characters have them."""
    if b"\0" not in head or len(head) < 4:
        return None
    as_utf_8 = _try_decode(head.replace(b"\0", b""), "utf-8")
    if 8 * head.count(0) < len(head) and as_utf_8 and not _CONTROL.search(as_utf_8):
        return None  # A stray zero beside a line's end would pass for UTF-16's.
    ascii_share = {}
    for encoding in _MARKED[1:]:
        text = _try_decode(head, encoding)
        if text and not _CONTROL.search(text):
            share = len(text.encode("ascii", "ignore")) / len(text)
            if share > 0.5 or "\n" in text or (share > 0.1 and " " in text):
                ascii_share[encoding] = share
    return max(ascii_share, key=ascii_share.__getitem__, default=None)


def _why_undecodable(error: UnicodeDecodeError, encoding: str, fix: str | None) -> str:
    data, start = bytes(error.object), error.start
    if error.reason in ("unexpected end of data", "truncated data") and (
        encoding != "utf-8" or error.end - start > 1
    ):
        return "the file ends in the middle of a character. Copy or download it again."
    problem = f"byte 0x{data[start]:02x} is not {encoding.upper()}."
    if encoding != "utf-8":
        return f"{problem} {fix or 'Pass the encoding that the file was saved in as --encoding.'}"
    if len(data[:start]) - len(data[:start].decode(errors="ignore")) > 8:
        return (
            f"{problem} The text before it is, so the file is damaged or mixes encodings. Repair that line."
        )
    if b"\0" in data:
        return f"{problem} This looks like a binary file. Pass text, JSON, CSV or Parquet."
    line_start = max(data.rfind(b"\n", 0, start) + 1, len(data[:start].rstrip(bytes(range(32, 128)))))
    sample = data[max(line_start, start - 20) : start + 2**14]
    if guess := _guess_encoding(sample):
        reading = excerpt(sample.decode(guess, "replace").splitlines()[0], 40)
        fix = fix or f"If that is right, pass --encoding {guess}; or save the file as UTF-8."
        return f"{problem} It looks like {guess}, where it reads {reading}. {fix}"
    return f"{problem} {fix or 'Name the encoding, as in --encoding cp1252, or save the file as UTF-8.'}"


def _guess_encoding(sample: bytes) -> str | None:
    sample = sample[: sample.rfind(b"\n") + 1] or sample
    # A few accents among ASCII are too little for statistics, and nearly always Western European.
    mostly_ascii = len(sample.decode("ascii", "ignore")) > 0.7 * len(sample)
    if mostly_ascii and not re.search(rb"[\x80-\xff]{3}", sample) and _try_decode(sample, "cp1252"):
        return "cp1252"
    import charset_normalizer

    best = charset_normalizer.from_bytes(sample, cp_isolation=_COMMON_ENCODINGS).best()
    return best.encoding if best else None
