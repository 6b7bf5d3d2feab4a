"""Reads records from JSON Lines, from a JSON array, or from indented objects one after another."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.names import ANY_PROMPT_NAME, fold
from tetherlm.readers.records import (
    MAX_DEPTH,
    MAX_RECORD_SIZE,
    LocatedRecords,
    as_record,
    json_value,
    too_deep,
    too_large,
)
from tetherlm.text import excerpt

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# Near misses, such as Python's single quotes, count: they should get an error, not be taken for plain text.
_JSON_START = re.compile(
    rf"""\s*+(?:
        (?:\[\s*+)*+\{{\s*+(?:["'“]|\w+\s*:\s*["'“\[]|\}}\s*?(?:[\n,\]]|\Z)|//|/\*)
        | (?:\[\s*+)++(?:{_STRING}\s*+(?:,|\]\s*?(?:\n|\Z)|\]\s*[,\]])|\]\s*\Z|//|/\*)
        | \[\s*\n\s*["'] | \['[^'\n]*+',\s*+' | \[{{8}}
    )""",
    re.VERBOSE,
)
_COMMENTS = re.compile(r"(?:\s*+(?:(?://|#|```).*|/\*(?s:.*?)\*/))*+")
_OBJECT_LINE = re.compile(r'\s*\{\s*".*\},?\s*')
_STRING_LINE = re.compile(rf"\s*{_STRING}\s*")
# Byte-order marks are left between files that were joined.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_LIST_NAMES = {"prompts", "questions"}
# A value that is cut by the end of a chunk fails within this many characters of that end.
_LONGEST_TOKEN = 16


def looks_like_json(head: str) -> bool:
    comments = _COMMENTS.match(head)
    if _JSON_START.match(head, comments.end() if comments else 0):
        return True
    lines = [line for line in head.split("\n", 20)[:20] if line.strip()]
    return 2 * sum(bool(_OBJECT_LINE.fullmatch(line)) for line in lines) >= max(len(lines), 1)


def looks_like_json_strings(lines: list[str]) -> bool:
    try:
        return bool(lines) and all(_STRING_LINE.fullmatch(line) and json.loads(line) for line in lines)
    except ValueError:
        return False


def json_records(chunks: Iterator[str], name: str, prompt_names: frozenset[str]) -> LocatedRecords:
    stream = _JsonStream(chunks, name)
    first = True
    while opening := stream.next_character():
        location = stream.location()
        if opening == "[":
            yield from _array_records(stream, location, first)
        else:
            value = stream.read_value(location)
            if first and (rows := _wrapped_rows(value, prompt_names)) and not stream.next_character():
                for number, row in enumerate(rows, 1):
                    yield f"{name}, item {number}", as_record(row, f"{name}, item {number}")
            elif first and _holds_columns(value) and not stream.next_character():
                raise InputError(
                    f"{name} holds whole columns, {excerpt(list(value))}, and not one record a prompt. "
                    "With pandas, save it with to_json(path, orient='records', lines=True)."
                )
            else:
                yield location, as_record(value, location)
        first = False


def _array_records(stream: "_JsonStream", array_location: str, first: bool) -> LocatedRecords:
    """An array is the file's list of records, or, if it holds chat messages, one record."""
    start, items = stream.characters_read, _array_items(stream, array_location)
    for location, item in items:
        if _is_message(item):
            messages = [item]
            for _, message in items:
                messages.append(message)
                if stream.characters_read - start > MAX_RECORD_SIZE:
                    raise too_large(array_location)
            yield array_location, {"messages": messages}
        elif isinstance(item, str) and not first:
            raise InputError(
                f"{array_location}: each line is an array of values with no names. "
                'Write objects, such as {"prompt": "...", "answer": "..."}.'
            )
        else:
            for place, row in itertools.chain([(location, item)], items):
                yield place, as_record(row, place)


def _array_items(stream: "_JsonStream", array_location: str) -> Iterator[tuple[str, Any]]:
    stream.position += 1
    number, last_line = 0, stream.line
    while (opening := stream.next_character()) != "]":
        if not opening:
            raise InputError(
                f"{array_location}: the array that opens here is never closed, so the file may be cut short. "
                "Copy it again, or end it with ]."
            )
        number += 1
        location = stream.location()
        if stream.line == last_line:
            location += f", item {number}"
        last_line = stream.line
        yield location, stream.read_value(location)
    stream.position += 1


def _is_message(value: Any) -> bool:
    names = set(map(fold, value)) if isinstance(value, dict) else set()
    return names.isdisjoint(ANY_PROMPT_NAME) and ({"role", "content"} <= names or {"from", "value"} <= names)


def _wrapped_rows(value: Any, prompt_names: frozenset[str]) -> list[Any] | None:
    """The rows of a file that is one object around one list, such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or not (prompt_names - _LIST_NAMES).isdisjoint(map(fold, value)):
        return None
    lists = [
        rows
        for name, rows in value.items()
        if rows and isinstance(rows, list) and (isinstance(rows[0], dict) or fold(name) in _LIST_NAMES)
    ]
    if len(lists) != 1 or _is_message(lists[0][0]):
        return None
    # Lists side by side are columns, and taking one would lose the others.
    beside = any(isinstance(other, list) and other is not lists[0] for other in value.values())
    return None if beside and not isinstance(lists[0][0], dict) else lists[0]


def _holds_columns(value: Any) -> bool:
    """Whether each field is a list of plain values or, as pandas saves them, an object of numbered ones."""

    def is_column(field: Any) -> bool:
        if isinstance(field, list):
            return bool(field) and not isinstance(field[0], dict | list)
        return isinstance(field, dict) and bool(field) and all(key.isdigit() for key in field)

    return isinstance(value, dict) and bool(value) and all(map(is_column, value.values()))


def _unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_fields, parse_constant=lambda word: None if word == "NaN" else float(word)
)


class _JsonStream:
    """Feeds `json` one value at a time. Unlike ijson, it gives each value's line and accepts NaN."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.position, self.line = 0, 1
        self.characters_read = 0
        self._chunks, self._name = chunks, name
        self._text, self._counted = "", 0

    def next_character(self) -> str:
        """Move to the start of the next value; empty at the end of the file."""
        while True:
            if gap := _BETWEEN_VALUES.match(self._text, self.position):
                self.position = gap.end()
            if self.position < len(self._text):
                return self._text[self.position]
            if not self._extend():
                return ""

    def location(self) -> str:
        self.line += self._text.count("\n", self._counted, self.position)
        self._counted = self.position
        return f"{self._name}, line {self.line}"

    def read_value(self, location: str) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.position)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_TOKEN
                if cut and len(self._text) - self.position > MAX_RECORD_SIZE:
                    raise too_large(location) from None
                if not (cut and self._extend()):
                    raise self._invalid(error, location) from None
            except RecursionError:
                raise too_deep(location) from None
            except KeyError as error:
                raise InputError(f"{location}: {excerpt(error.args[0])} appears twice. Keep one.") from None
            except ValueError:
                raise InputError(f"{location}: a number has thousands of digits. Put it in quotes.") from None
        source, self.position = self._text[self.position : end], end
        self.characters_read += len(source)
        if len(source) > MAX_RECORD_SIZE:
            raise too_large(location)
        # Walking the value is slow, so it is done only where the text shows that something could be wrong.
        may_be_deep = len(source) > 2 * MAX_DEPTH and source.count("{") + source.count("[") > MAX_DEPTH
        if may_be_deep or ("\\u" in source and _SURROGATE_ESCAPE.search(source)):
            json_value(value, location)
        return value

    def _extend(self) -> bool:
        """Drop what was read and at least double the rest, so that parsing again costs linear time in all."""
        pieces, added = [self._text[self.position :]], 0
        for chunk in self._chunks:
            pieces.append(chunk)
            added += len(chunk)
            if added >= len(pieces[0]) or added + len(pieces[0]) > MAX_RECORD_SIZE:
                break
        if added:
            self.location()
            self._text, self.position, self._counted = "".join(pieces), 0, 0
        return added > 0

    def _invalid(self, error: json.JSONDecodeError, location: str) -> InputError:
        rest = self._text[error.pos : error.pos + 40].split("\n")[0]
        line = self.line + self._text.count("\n", self._counted, error.pos)
        reason = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        fix = "Repair or remove the record."
        if rest.startswith(("'", "“", "True", "False", "None")):
            fix = "JSON needs straight double quotes, and true, false and null: write it with json.dumps."
        elif rest.startswith(("//", "/*", "#")):
            fix = "JSON has no comments: remove it."
        elif rest.startswith("```"):
            fix = "Remove the Markdown fence around the data."
        elif rest.startswith(("}", "]")) and self._text[: error.pos].rstrip().endswith(","):
            fix = "Remove the comma before it."
        elif rest[:1].isdigit() and self._text[error.pos - 1 : error.pos] == "0":
            fix = 'Put a number that starts with 0 in quotes: "007".'
        elif reason.startswith("invalid control"):
            reason, fix = "a line break or tab inside a string", r"Close the string, or write \n or \t."
        elif reason.startswith("invalid \\"):
            fix = r"Write a backslash as \\."
        where = f" at {excerpt(rest)}" if rest else ""
        if line != self.line:
            where += f" on line {line}"
        return InputError(f"{location}: not valid JSON ({reason}{where}). {fix}")
