"""Splits streams of text into documents, without holding a whole document in memory."""

import re
from collections.abc import Iterable, Iterator

from tetherlm.errors import InputError

# Pieces of text, with a document's end between each and the next. The last runs on into the next batch.
Pieces = list[str]
BATCH_CHARACTERS = 1 << 17
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "\\": "\\"}


def parse_terminator(typed: str | None) -> str | None:
    if typed is None:
        return None
    if not isinstance(typed, str) or not typed:
        raise InputError(f"terminator is {typed!r}. Give the text that ends a document, such as \\n.")
    return re.sub(
        r"\\([nrtfv0\\]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})",
        lambda escape: _ESCAPES.get(escape[1]) or chr(int(escape[1][1:], 16)),
        typed,
    )


def split_documents(sources: Iterable[Iterable[str]], terminator: str | None) -> Iterator[Pieces]:
    """Batches of bounded size. Each source is the chunks of one file or string, and ends a document."""
    batch, size = [""], 0
    for chunks in sources:
        for pieces in _split_source(chunks, terminator):
            batch[-1] += pieces[0]
            batch += pieces[1:]
            size += sum(map(len, pieces)) + len(pieces)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [""], 0
    yield batch


def _split_source(chunks: Iterable[str], terminator: str | None) -> Iterator[Pieces]:
    carried = ""  # It may be the start of a terminator.
    for chunk in chunks:
        for start in range(0, len(chunk), BATCH_CHARACTERS):
            text = carried + chunk[start : start + BATCH_CHARACTERS]
            pieces = text.split(terminator) if terminator else [text]
            if terminator:
                cut = max(0, len(pieces[-1]) - len(terminator) + 1)
                pieces[-1], carried = pieces[-1][:cut], pieces[-1][cut:]
            yield pieces
    yield [carried, ""]
