"""Numbers and untrusted text, as the page shows them."""

import json
import math
from collections.abc import Mapping

MISSING = "–"
_HEAD_CHARACTERS, _TAIL_CHARACTERS = 700, 700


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


def size(count: float) -> str:
    power = min(4, int(math.log2(max(count, 1)) // 10))
    return f"{number(count / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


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
    omitted = len(text) - _HEAD_CHARACTERS - _TAIL_CHARACTERS
    if omitted < 100:
        return text
    return f"{text[:_HEAD_CHARACTERS]}\n[… {omitted:,} characters left out …]\n{text[-_TAIL_CHARACTERS:]}"
