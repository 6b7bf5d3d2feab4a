"""Reads records from CSV and similar tables. Every cell stays text, so 007 keeps its zeros."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator

from tetherlm.errors import InputError
from tetherlm.readers.names import ANY_ANSWER_NAME, ANY_PROMPT_NAME, fold
from tetherlm.readers.records import MAX_RECORD_SIZE, LocatedRecords, too_large
from tetherlm.readers.table_layout import NO_SEPARATOR, TableLayout
from tetherlm.text import excerpt

logger = logging.getLogger(__name__)

_PROMPT_OR_ANSWER = ANY_PROMPT_NAME | ANY_ANSWER_NAME
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"[-:\s]+")


def table_records(lines: Iterator[str], name: str, layout: TableLayout) -> LocatedRecords:
    title = [line for line in itertools.islice(lines, (layout.header_line or 1) - 1) if line.strip(" \t,;|")]
    if title:
        logger.info("%s: the header is on line %d; what is above it is skipped.", name, layout.header_line)
    rows = _rows(lines, name, layout)
    header = ["prompt"]
    if layout.header_line:
        location, header = next(rows, (name, header))
    elif layout.separator != NO_SEPARATOR:
        location, cells = next(rows, (name, []))
        example = f"prompt{layout.separator}answer"
        raise InputError(
            f"{location}: this looks like a table with no header, starting {excerpt(cells)}. Add a first "
            f"line that names the columns, such as {example!r}, or just 'prompt' if each line is one prompt."
        )
    names = _column_names(header, f"{name}, line {layout.header_line}")
    width = len(names)
    unnamed = [column for column, cell in zip(names, header, strict=False) if not cell.strip()]
    # Some programs leave out a row's last empty cells. A row that lacks its prompt or answer is broken.
    known = [index for index, column in enumerate(names) if fold(column) in _PROMPT_OR_ANSWER]
    fewest = max(min(2, width), max(known, default=width - 1) + 1)
    repeated_header = (header, ["\ufeff" + header[0], *header[1:]]) if width > 1 else ()
    cells = []
    for location, cells in rows:
        if cells in repeated_header:  # files that were joined
            continue
        if len(cells) != width:
            if len(cells) < fewest or "".join(cells[width:]).strip():
                raise _wrong_width(location, cells, width, layout.separator)
            cells = (cells + [""] * width)[:width]
        record = dict(zip(names, cells, strict=True))
        for column in unnamed:
            if not record[column].strip():
                del record[column]
        yield location, record
    if width > 1 and cells and _TOTAL.fullmatch(cells[0]):
        logger.warning(
            "%s looks like a row of totals, but is read like the others. Remove it if so.", location
        )


def _rows(lines: Iterator[str], name: str, layout: TableLayout) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the place where it starts."""
    first_line = layout.header_line or 1
    location, size = f"{name}, line {first_line}", 0
    row_lines: list[str] = []
    header_text = ""

    def bounded_lines() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line) + 1
            if size > MAX_RECORD_SIZE:
                raise InputError(f"{too_large(location)} If it is short, close its quotation mark.")
            row_lines.append(line)
            yield line

    reader = layout.reader(bounded_lines())
    try:
        for cells in reader:
            header_text = header_text or row_lines[0]
            if len(row_lines) > 1 and _may_be_unquoted_rows(row_lines, header_text, layout.separator):
                raise InputError(
                    f"{location}: a cell opens with a quotation mark that closes {len(row_lines) - 1} "
                    "line(s) below, but each of those lines is also a whole row. If the mark is text, put "
                    'the cell in quotes and write each " in it as "". If it is one cell, put the names in '
                    "the header in quotes too."
                )
            row_lines.clear()
            content = "".join(cells)
            if content.strip() and not (layout.separator == "|" and _MARKDOWN_RULE.fullmatch(content)):
                yield location, [cell.strip(" ") for cell in cells] if layout.padded else cells
            location, size = f"{name}, line {first_line + reader.line_num}", 0
    except csv.Error as error:
        problem = "is never closed" if "end of data" in str(error) else "closes in the middle of a cell"
        raise InputError(
            f'{location}: a quotation mark {problem}. Quote the whole cell, and write each " in it as "".'
        ) from None


def _may_be_unquoted_rows(lines: list[str], header: str, separator: str) -> bool:
    """Programs that write tabs often quote nothing, and two stray marks would join the rows between them."""
    if separator not in "\t|" or '"' in header or any('""' in line for line in lines):
        return False
    # A line that starts with a tab is more likely indented code than a row with an empty first cell.
    return all(line.count(separator) == header.count(separator) and line[0] != "\t" for line in lines if line)


def _column_names(header: list[str], location: str) -> list[str]:
    names = [cell.strip().strip('"') for cell in header]
    while len(names) > 1 and not names[-1]:
        names.pop()
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{location}: {count} columns are named {excerpt(name)}. Rename or remove one.")
    return names


def _wrong_width(location: str, cells: list[str], width: int, separator: str) -> InputError:
    fix = (
        f"Put quotes around any cell that holds {separator!r}, or name every column."
        if len(cells) > width
        else "Complete or remove the row, or put quotes around a cell that holds a line break."
    )
    if cells[0].startswith("```"):
        fix = "Remove the Markdown fence around the table."
    return InputError(
        f"{location}: the header has {width} column{'s' * (width > 1)}, "
        f"but this row has {len(cells)}: {excerpt(cells)}. {fix}"
    )
