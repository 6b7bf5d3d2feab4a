"""A record is a dict of JSON values, with limits on its size and depth."""

import datetime
import decimal
import math
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from tetherlm.errors import InputError
from tetherlm.text import excerpt, size_text

MAX_RECORD_SIZE = 16 * 2**20  # characters
MAX_DEPTH = 64

Record = dict[str, Any]
LocatedRecords = Iterator[tuple[str, Record]]


def too_large(location: str) -> InputError:
    limit = size_text(MAX_RECORD_SIZE)
    return InputError(f"{location}: the record is over the limit of {limit}. Split it or remove it.")


def too_deep(location: str) -> InputError:
    return InputError(f"{location}: the record is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def as_record(value: Any, location: str) -> Record:
    """A bare string is a prompt, and a bare list is a conversation."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return {"messages": value}
    raise InputError(
        f"{location}: {excerpt(value)} is not a record. Give an object with named fields, "
        "a string, or a list of chat messages."
    )


def json_value(value: Any, location: str) -> Any:
    """A copy of `value` made of JSON's types. NaN, a data frame's missing value, becomes None."""
    remaining = MAX_RECORD_SIZE

    def convert(value: Any, depth: int, column: str | None) -> Any:
        nonlocal remaining
        remaining -= len(value) + 1 if isinstance(value, str) else 1
        if remaining < 0:
            raise too_large(location)
        if isinstance(value, str):
            return refuse_surrogates(value, location)
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float):
            return None if math.isnan(value) else float(value)
        if not isinstance(value, Mapping | list | tuple):
            return convert(_to_builtin(value, location, column), depth, column)
        if depth > MAX_DEPTH:
            raise too_deep(location)
        if isinstance(value, Mapping):
            return {
                convert(str(name), depth, column): convert(item, depth + 1, column or str(name))
                for name, item in value.items()
            }
        return [convert(item, depth + 1, column) for item in value]

    return convert(value, 1, None)


def refuse_surrogates(text: str, location: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{location}: {text[error.start]!r} is half of a character, as when an emoji is cut in two. "
            "Remove it or restore the other half."
        ) from None
    return text


def _to_builtin(value: Any, location: str, column: str | None) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    elif hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):  # arrays, tensors
        return listed
    raise InputError(
        f"{location}: {f'column {excerpt(column)}' if column else 'the row'} holds a value of type "
        f"{type(value).__name__}. Keep only text, numbers, and lists and dicts of them."
    )
