"""Reads records from Python objects: lists, generators, data frames and `datasets` objects."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.records import LocatedRecords, as_record, json_value
from tetherlm.text import excerpt


def check_rows(rows: Any) -> None:
    """Refuse what is not a sequence of rows, without consuming it."""
    if isinstance(rows, Mapping):
        raise InputError(
            f"The rows are a {type(rows).__name__} with the keys {excerpt(list(rows))}. "
            "Pass one split, such as dataset['train'], or a list with one dict a row."
        )
    if isinstance(rows, Set):
        raise InputError("The rows are a set, whose order changes from run to run. Pass a list.")
    if isinstance(rows, str | bytes) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise InputError(f"{excerpt(rows)} holds no rows. Pass a file's path, a list or a datasets.Dataset.")


def python_records(rows: Any) -> LocatedRecords:
    """(location, record) for each dict, string or message list in `rows`."""
    check_rows(rows)
    name = type(rows).__name__
    if hasattr(rows, "itertuples"):  # Iterating over a data frame gives its column names.
        columns = list(rows.columns)
        rows = (dict(zip(columns, row, strict=True)) for row in rows.itertuples(index=False, name=None))
    for index, row in enumerate(rows):
        location = f"{name}[{index}]"
        yield location, as_record(json_value(row, location), location)
