"""Finding text that stands beside the prompt and that the model will not see, such as half of a problem.

Text is told from labels and identifiers by what it looks like, since no list of names covers every data set.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from tetherlm.prompts.lookup import Column
from tetherlm.readers.messages import read_history, role_of
from tetherlm.readers.names import ANY_ANSWER_NAME, CHAT_COLUMN_NAMES, SYSTEM_NAMES, fold
from tetherlm.readers.records import Record

# A reference that was not chosen as the answer may well be a passage.
_ONLY_ANSWERS = ANY_ANSWER_NAME - {"reference"}
_SENTENCE_WORDS = 4
_ROWS_PER_CATEGORY = 4
_MOST_INDICES = 6
_WORDS = re.compile(r"[^\W\d_]{3}")
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese, Chinese


class Row(NamedTuple):
    location: str
    record: Record
    prompt_text: str
    answer_text: str


class _Leaf(NamedTuple):
    place: Column
    text: str
    is_lettered: bool  # It is one of fields such as A, B, C or option1, option2.


def unseen_text(rows: Iterable[Row], used: Collection[Column]) -> dict[Column, list[Column]]:
    """Each column with unseen text, and the template fields that would show it in every row."""
    columns: dict[Column, list[list[_Leaf]]] = defaultdict(list)
    for row in rows:
        leaves: dict[Column, list[_Leaf]] = defaultdict(list)
        elsewhere = [(name,) for name in row.record if name == "environment" or _reaches_template(row, name)]
        for leaf in _leaves(row.record, (), {*used, *elsewhere}):
            if leaf.place[0] == "metadata" and not _WORDS.search(leaf.text):
                continue  # Generators such as reasoning-gym keep a problem's numbers there.
            leaves[tuple(key for key in leaf.place if isinstance(key, str))].append(leaf)
        for column, its_leaves in leaves.items():
            if not all(_adds_nothing(leaf.text, row) for leaf in its_leaves):
                columns[column].append(its_leaves)
    return {column: _fields(column, cells) for column, cells in columns.items() if _is_text(cells)}


def _reaches_template(row: Row, name: str) -> bool:
    if fold(name) == "history":
        return bool(read_history(row.record[name], row.location))
    return (
        isinstance(row.record[name], str) if fold(name) in SYSTEM_NAMES else fold(name) in CHAT_COLUMN_NAMES
    )


def _leaves(value: Any, place: Column, used: set[Column], is_lettered: bool = False) -> Iterator[_Leaf]:
    if place in used:
        return
    if isinstance(value, list):
        for index, item in enumerate(value):
            if role_of(item) != "assistant":  # A reply is an answer.
                yield from _leaves(item, (*place, index), used)
    elif isinstance(value, dict):
        for name, field in value.items():
            if not _names_an_answer(name) and not (name in ("role", "from") and role_of(value)):
                yield from _leaves(field, (*place, name), used, _is_lettered(name, value))
    elif isinstance(value, str) or (type(value) in (int, float) and isinstance(place[-1], int)):
        yield _Leaf(place, str(value).strip(), is_lettered)


def _names_an_answer(name: str) -> bool:
    """By its last word, so that canonical_solution is an answer and answer_choices is not."""
    return not _ONLY_ANSWERS.isdisjoint((fold(name), fold(name).rpartition("_")[2]))


def _is_lettered(name: str, fields: Record) -> bool:
    return name[-1:].isalnum() and any(name[:-1] + chr(ord(name[-1]) + step) in fields for step in (-1, 1))


def _adds_nothing(text: str, row: Row) -> bool:
    """It is in the prompt, or it is the prompt and its answer set out as one text."""
    first_line = row.prompt_text.strip().partition("\n")[0]
    return text in row.prompt_text or bool(
        row.answer_text and text.endswith(row.answer_text) and first_line in text
    )


def _is_text(cells: list[list[_Leaf]]) -> bool:
    """A sentence always is. A phrase or a list is, unless rows share a few values, as categories do."""
    leaves = [leaf for cell in cells for leaf in cell]
    if any(leaf.is_lettered or _word_count(leaf.text) >= _SENTENCE_WORDS for leaf in leaves):
        return True
    if 1 < len({tuple(cell) for cell in cells}) <= len(cells) / _ROWS_PER_CATEGORY:
        return False
    return any(_is_phrase(leaf.text) or any(isinstance(key, int) for key in leaf.place) for leaf in leaves)


def _word_count(text: str) -> int:
    start = text[:200]
    words = [word for word in start.split() if any(map(str.isalnum, word))]
    return max(len(words), len(_UNSPACED_LETTER.findall(start)) // 2)


def _is_phrase(text: str) -> bool:
    """A few words that are not a name or a title, as "Number Theory" is."""
    return _word_count(text) > 1 and any(map(str.isalpha, text)) and not (text.istitle() or text.isupper())


def _fields(column: Column, cells: list[list[_Leaf]]) -> list[Column]:
    """Each item by its index if all rows have the same few, and else the list as a whole."""
    first, *others = {tuple(leaf.place for leaf in cell) for cell in cells}
    return [column] if others or len(first) > _MOST_INDICES else list(first)
