"""Reads what users' functions return: lists, arrays, tensors, generators and the numbers in them."""

import math
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from itertools import islice
from numbers import Real
from typing import Any


def as_number(value: Any) -> float | None:
    """Returns the value as a float, or None if it is not one number. Text is never a number."""
    value = _unwrap_array(value)
    if isinstance(value, list) and len(value) == 1:  # As from a model with one output.
        value = value[0]
    if not isinstance(value, Real | Decimal):
        return None
    try:
        return float(value)
    except (OverflowError, ValueError):
        return math.inf


def as_list(values: Any, limit: int) -> list[Any] | None:
    """Returns an ordered collection's entries, or else None. An iterator stops at `limit`."""
    values = _unwrap_array(values)
    if isinstance(values, list | tuple):
        return list(values)
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        return None
    return list(islice(values, limit))


def _unwrap_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
