"""Formats numbers, settings and conversations for the page and for a terminal."""

import json
from collections.abc import Mapping

from tetherlm.text import shorten

MISSING = "–"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # Adding zero turns -0.0 into 0.0.


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def steps(count: int) -> str:
    return f"{count:,} step{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{number(seconds)} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def setting(value: object) -> str:
    if value is None:
        return MISSING
    return shortened(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False))


def conversation(value: object) -> str:
    """A prompt or a completion, whether it is a string or a list of messages."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "\n".join(
            f"{message.get('role')}: {content_text(message.get('content'))}" for message in value
        )
    return shortened("" if value is None else str(value))


def content_text(content: object) -> str:
    """A message's content, which may be absent or a list of parts."""
    if isinstance(content, list):
        return "".join(str(part.get("text", part) if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else str(content)


def shortened(text: str) -> str:
    """Keeps both ends, since an answer usually comes last."""
    return shorten(text, 700, tail=700)
