"""Escapes and shortens users' and models' text for messages, terminals and pages."""

import re
import sys
from collections.abc import Sequence

# Controls (but for tab and newline), marks that reverse the text's direction, and lone surrogates.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def visible(text: str) -> str:
    """`text` with each control character written as its escape."""
    return _HIDDEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str) -> None:
    """Prints a result on standard output. Characters that its encoding lacks are written as escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(visible(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def size_text(count: float) -> str:
    """A number of bytes to about three digits, such as "800 MiB" or "2.5 GiB"."""
    power = min(len(_BYTE_UNITS) - 1, (int(max(count, 1)).bit_length() - 1) // 10)
    value = count / 1024**power
    return f"{value:{',.0f' if value >= 100 else '.3g'}} {_BYTE_UNITS[power]}"


def shorten(text: str, width: int, tail: int = 0) -> str:
    """The first `width` and the last `tail` characters of `text`, with a mark where the rest was."""
    omitted = len(text) - width - tail
    mark = f"\n[… {omitted:,} characters left out …]\n" if tail else "..."
    return text if omitted <= len(mark) else text[:width] + mark + text[len(text) - tail :]


def excerpt(value: object, width: int = 60) -> str:
    """Any value, quoted briefly for a message, with control characters escaped."""
    try:
        return repr(shorten(value, width)) if isinstance(value, str) else shorten(visible(repr(value)), width)
    except Exception:  # Python refuses to print a huge integer, and a user's __repr__ may raise.
        return f"a value of type {type(value).__name__}"


def listed(names: Sequence[str], most: int = 20) -> str:
    """The first few names, quoted, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(excerpt(name, 40) for name in names[:most]) + rest or "none"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand inside one of our sentences."""
    return shorten(visible(str(error).strip().replace(":\n", ": ").partition("\n")[0].rstrip(".")), 300)
