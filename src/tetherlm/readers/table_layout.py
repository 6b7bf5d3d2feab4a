"""Finds a table's separator, quoting and header. `csv.Sniffer` fails on titles and on prose."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tetherlm.readers.names import ANY_ANSWER_NAME, fold
from tetherlm.readers.records import MAX_RECORD_SIZE

# A Unicode noncharacter stands in for "no separator", so that a single column may hold bare commas.
NO_SEPARATOR = "\uffff"
_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 20
_SAMPLE_ROWS = 200
_NAME = re.compile(r"(?=.*[^\W\d])[^?!\"\n]{0,60}[^?!.\"\n]|#|\w+\.")

NumberedRow = tuple[int, list[str]]  # the line on which it starts, from 1, and its cells


@dataclass(frozen=True)
class TableLayout:
    separator: str
    header_line: int | None = None
    quoted: bool = True
    padded: bool = False

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        # The csv module has one limit for the whole process; this only ever raises it.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
        return csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )


def find_table(lines: list[str], prompt_names: frozenset[str]) -> TableLayout | None:
    """The layout of `lines`, or None for prose. It has no header line if the cells have no names."""
    present = [separator for separator in _SEPARATORS if any(separator in line for line in lines[:100])]
    samples = {separator: _sample(TableLayout(separator), lines) for separator in present}
    headers = [
        (score, -line, separator)
        for separator, rows in samples.items()
        for line, score in _header_candidates(rows, prompt_names)
    ]
    if headers:
        _, line, separator = max(headers, key=lambda header: header[:2])
        return _with_quoting(TableLayout(separator, -line), lines, samples[separator])
    if header_line := _single_column_header(lines, prompt_names):
        return _with_quoting(TableLayout(NO_SEPARATOR, header_line), lines, [])
    for separator, rows in samples.items():
        body = list(itertools.dropwhile(lambda row: len(_non_empty(row[1])) < 2, rows))
        if len(rows) - len(body) <= min(_MOST_TITLE_ROWS, len(body)) and _is_grid(body, separator):
            line, cells = body[0]
            named = _are_names(cells) and len(set(_non_empty(cells))) == len(_non_empty(cells))
            return _with_quoting(TableLayout(separator, line if named else None), lines, body)
    return TableLayout(NO_SEPARATOR) if _is_quoted_column(lines) else None


def _rows(layout: TableLayout, lines: list[str], strict: bool) -> Iterator[NumberedRow]:
    reader, start = layout.reader(lines, strict), 1
    for cells in reader:
        if _non_empty(cells):
            yield start, cells
        start = reader.line_num + 1


def _sample(layout: TableLayout, lines: list[str]) -> list[NumberedRow]:
    return list(itertools.islice(_rows(layout, lines, strict=False), _SAMPLE_ROWS))


def _non_empty(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _unquoted(cell: str) -> str:
    return cell.strip().strip('"')


def _are_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(_unquoted(cell)) and len(cell.split()) <= 5 for cell in _non_empty(cells))


def _header_candidates(
    rows: list[NumberedRow], prompt_names: frozenset[str]
) -> Iterator[tuple[int, tuple[bool, ...]]]:
    """The lines that could be the header, each with a score: a title may say "Questions" too."""
    for index, (line, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        names = [fold(_unquoted(cell)) for cell in _non_empty(cells)]
        if len(cells) < 2 or prompt_names.isdisjoint(names):
            continue
        below = [len(row) for _, row in rows[index + 1 :]]
        agreeing = below.count(len(cells)) / len(below) if below else float(index == 0)
        unspaced = not any(cell.startswith(" ") for cell in cells)
        has_answer = not ANY_ANSWER_NAME.isdisjoint(names)
        if len(names) == 1:  # empty columns beside a single one, or a line of prose that ends in a comma
            possible = agreeing == 1
        elif index == 0 and (unspaced or has_answer):
            possible = True  # If the rows disagree with it, they are bad rows.
        else:
            possible = _are_names(cells) and (agreeing > 0.9 or (unspaced and (has_answer or agreeing > 0.5)))
        if possible:
            yield line, (len(names) > 1, has_answer and index == 0, agreeing > 0.5, unspaced)


def _single_column_header(lines: list[str], prompt_names: frozenset[str]) -> int | None:
    """The line that names the only column: the first, or one set off from a title by a blank line."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    for index, (number, line) in enumerate(filled[:5]):
        name = fold(_unquoted(line))
        if name not in prompt_names:
            continue
        heading = index + 1 < len(filled) and filled[index + 1][0] > number + 1  # a blank line follows
        if name.startswith("prompt") or (not heading and (index == 0 or not lines[number - 2].strip())):
            return number
    return None


def _is_grid(rows: list[NumberedRow], separator: str) -> bool:
    """Whether rows have one width, and the separator is not just their punctuation."""
    if len(rows) < 2:
        return False
    regular = [cells for _, cells in rows if len(cells) == len(rows[0][1]) and len(_non_empty(cells)) > 1]
    if len(regular) < 0.9 * len(rows):
        return False
    if separator == "\t":
        return True
    separators = punctuation = 0
    for cells in regular:
        lists_numbers = " " in cells[0].strip() and cells[0][-1].isdigit()  # "Sort 3,1,2" or "Add 1,000"
        for cell in _non_empty(cells[1:]):
            separators += 1
            punctuation += cell.startswith(" ") or (lists_numbers and cell[0].isdigit())
    return punctuation < 0.5 * separators


def _is_quoted_column(lines: list[str]) -> bool:
    """Whether this is one column from a spreadsheet, which quotes exactly the cells that need it."""
    if not any(line.startswith('"') for line in lines) or not _quotes_pair_up(TableLayout(","), lines, False):
        return False
    for line, cells in _sample(TableLayout(","), lines):
        if len(cells) > 1 or lines[line - 1].startswith('"') != bool(re.search(r'[,"\n]', cells[0])):
            return False
    return True


def _quotes_pair_up(layout: TableLayout, lines: list[str], may_be_cut: bool = True) -> bool:
    try:
        for _ in itertools.islice(_rows(layout, lines, strict=True), _SAMPLE_ROWS):
            pass
    except csv.Error as error:
        return may_be_cut and "end of data" in str(error)
    return True


def _is_padded(table: list[list[str]]) -> bool:
    """Whether a space follows each separator. Quoted cells may lack it, so the header has a say."""

    def spaced_share(cells: Iterable[str]) -> float:
        spaced = [cell.startswith(" ") for cell in cells if cell]
        return sum(spaced) / max(1, len(spaced))

    if spaced_share(cell for cells in table for cell in cells[1:2]) > 0.75:
        return True
    body = (cell for cells in table[1:] for cell in cells[1:])
    return bool(table) and spaced_share(table[0][1:]) == 1 and spaced_share(body) >= 0.5


def _with_quoting(layout: TableLayout, lines: list[str], rows: list[NumberedRow]) -> TableLayout:
    header_line = layout.header_line or 1
    layout = replace(layout, padded=_is_padded([cells for line, cells in rows if line >= header_line]))
    if layout.separator in ",;":
        return layout
    # Programs that write tabs often quote nothing, and then a quotation mark is just text.
    return replace(layout, quoted=_quotes_pair_up(layout, lines[header_line - 1 :]))
