"""Users' and models' text, as messages, terminals and pages show it."""

import re

# Controls (but for tab and newline), marks that reverse the text's direction, and lone surrogates.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """`text` with each character that would act, not show, written as its escape."""
    return _HIDDEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str) -> None:
    """A result, on standard output."""
    print(visible(text), flush=True)


def size_text(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
