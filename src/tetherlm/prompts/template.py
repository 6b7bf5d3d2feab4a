"""--prompt-template: text with the names of columns in braces."""

import re

from tetherlm.errors import InputError
from tetherlm.prompts.lookup import Column, Sample, as_text, value_at
from tetherlm.readers.records import Record
from tetherlm.settings import flag
from tetherlm.text import excerpt

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_NAME = re.compile(r"\w[\w .-]*")
_INDEXED_NAME = re.compile(rf"({_NAME.pattern})\[-?\d+\].*")


def names_in(template: str) -> list[str]:
    return [name for name in _BRACES.findall(template) if name]


class PromptTemplate:
    def __init__(self, text: str, sample: Sample) -> None:
        self.text = text
        self.fields: dict[str, Column] = {
            name: sample.named(name, "prompt_template") for name in names_in(text) if _is_field(name, sample)
        }
        if not self.fields:
            raise InputError(
                f"prompt_template ({flag('prompt_template')}) is {excerpt(text)}, which names no column. "
                f"Put one in braces; the columns are {sample.listed()}."
            )

    def fill(self, location: str, record: Record) -> str:
        texts = {}
        for name, column in self.fields.items():
            value = value_at(record, column)
            texts[name] = (
                str(value) if isinstance(value, list | bool) else as_text(value, column, location, record)
            )
        if not any(text.strip() for text in texts.values()):
            return ""
        return _BRACES.sub(
            lambda field: texts.get(field[1], field[0]) if field[1] is not None else field[0][0], self.text
        )


def _is_field(name: str, sample: Sample) -> bool:
    r"""Braces around anything but a name, as in {"key": 1} or \sqrt{x[1]}, are text."""
    if _NAME.fullmatch(name) or sample.find(name):
        return True
    indexed = _INDEXED_NAME.fullmatch(name)
    return bool(indexed and (sample.find(indexed[1]) or sample.closest(indexed[1])))  # a slip, to be named
