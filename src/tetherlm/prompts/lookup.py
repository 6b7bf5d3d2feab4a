"""From the name of a column, such as cases[0].input, to its value in a record."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.names import fold
from tetherlm.readers.records import Record
from tetherlm.settings import flag
from tetherlm.text import excerpt, listed

Column = tuple[str | int, ...]  # the keys and list indices that lead to a value
MISSING = object()


class Sample:
    """The first records of a source, and the columns that they have."""

    def __init__(self, located: Sequence[tuple[str, Record]]) -> None:
        self.location = located[0][0]
        self.records = [record for _, record in located]
        self.columns: dict[Column, str] = {}
        for record in self.records:
            self._add_columns(record, ())

    def values(self, column: Column) -> list[Any]:
        """One for each record, with None where it has none."""
        return [None if (value := value_at(one, column)) is MISSING else value for one in self.records]

    def find(self, name: str) -> Column:
        """The column that `name` means, in any letter case. It is empty if there is none."""
        if column := self._spelled(name):
            return column
        parts = dotted(name).split(".")
        for cut in range(len(parts), 0, -1):  # What follows the cut leads into a list.
            inside = tuple(int(part) if re.fullmatch(r"-?\d{1,9}", part) else part for part in parts[cut:])
            if start := self._spelled(".".join(parts[:cut])):
                found = any(value_at(record, start + inside) is not MISSING for record in self.records)
                return start + inside if found else ()
        return ()

    def named(self, name: str, setting: str) -> Column:
        if column := self.find(name):
            return column
        close = self.closest(name)
        fix = " Write {{ and }} for plain braces." if setting == "prompt_template" else ""
        raise InputError(
            f"{self.location}: {setting} ({flag(setting)}) names {name!r}, but the columns are "
            f"{self.listed()}.{f' Did you mean {excerpt(close)}?' if close else fix}"
        )

    def closest(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(name, list(self.columns.values()), n=1)), None)

    def listed(self) -> str:
        parents = {column[:-1] for column in self.columns}
        return listed([name for column, name in self.columns.items() if column not in parents])

    def _spelled(self, name: str) -> Column:
        exact = [column for column, its_name in self.columns.items() if its_name == name]
        found = exact[-1:] or [column for column, other in self.columns.items() if fold(other) == fold(name)]
        return found[0] if len(found) == 1 else ()

    def _add_columns(self, fields: Record, parent: Column) -> None:
        for name, value in fields.items():
            if (column := (*parent, name)) not in self.columns:
                self.columns[column] = name_of(column)
            if isinstance(value, dict):
                self._add_columns(value, column)


def dotted(name: str) -> str:
    """cases.0.input for cases[0].input. Both mean the same."""
    return re.sub(r"\[(-?\d+)\]", r".\1", name)


def name_of(column: Column) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in column).removeprefix(".")


def shown(column: Column) -> str:
    return excerpt(name_of(column))


def value_at(value: Any, column: Column) -> Any:
    """The value, or `MISSING`. A name with no index before it takes that field from every item of a list."""
    for depth, key in enumerate(column):
        if isinstance(value, list) and isinstance(key, int) and -len(value) <= key < len(value):
            value = value[key]
        elif isinstance(value, list) and isinstance(key, str):
            items = [found for item in value if (found := value_at(item, column[depth:])) is not MISSING]
            return items if items or not value else MISSING
        elif isinstance(value, dict) and isinstance(key, str):
            if key not in value:  # This row may spell the name differently from the first ones.
                key = next((name for name in value if fold(name) == fold(key)), key)
            value = value.get(key, MISSING)
        else:
            return MISSING
    return value


def as_text(value: Any, column: Column, location: str, record: Record) -> str:
    if type(value) in (str, int, float):
        return str(value)
    if value is None:
        return ""
    if value is MISSING:
        raise InputError(
            f"{location}: this row has no column {shown(column)}, only {listed(list(record))}. "
            "Add it, or remove the row."
        )
    raise InputError(
        f"{location}: column {shown(column)} holds {excerpt(value)}: neither text nor chat messages. "
        "Give one record a prompt, and name a nested field with dots: --prompt-column task.text."
    )
