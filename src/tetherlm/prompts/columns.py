"""Which columns of a record are the prompt and the answer, and what they hold."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.messages import Message, messages_in_text, read_messages
from tetherlm.readers.names import ANSWER_NAMES, PROMPT_NAMES, fold
from tetherlm.readers.records import Record
from tetherlm.settings import TaskOptions, flag
from tetherlm.text import excerpt, listed

logger = logging.getLogger(__name__)

Column = tuple[str, ...]  # the keys that lead to a value, one for each level of nesting

_TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_ALPACA_INPUTS = ("input", "context")
_USUALLY_IN_THE_PROMPT = (*_ALPACA_INPUTS, "system", "system_prompt", "history", "choices", "options")
_MISSING = object()


def named_columns(options: TaskOptions) -> list[str]:
    """The columns that the settings name."""
    fields = _TEMPLATE_FIELD.findall(options.prompt_template or "")
    return [name for name in (options.prompt_column, options.answer_column, *fields) if name]


class Columns:
    """The choice of columns, made once from the first records and then applied to each."""

    def __init__(self, sample: Sequence[tuple[str, Record]], options: TaskOptions) -> None:
        self._first_location = sample[0][0]
        self._present = _columns_in(record for _, record in sample)
        self._template = options.prompt_template
        self._fields: dict[str, Column] = {}
        self._prompt: Column = ()
        self._input: Column = ()
        if self._template is not None:
            self._fields = self._template_fields(self._template, options)
        elif options.prompt_column is not None:
            self._prompt = self._named(options.prompt_column, "prompt_column")
        else:
            self._prompt, self._input = self._usual_prompt(options)
        self._answer = (
            self._usual(ANSWER_NAMES, "answer", taken=self._prompt)
            if options.answer_column is None
            else self._named(options.answer_column, "answer_column")
        )
        self._own_key = self._prompt[0] if len(self._prompt) == 1 else None

    def describe(self, has_answers: bool) -> str:
        prompt = " and ".join(map(_shown, filter(None, [self._prompt, self._input])))
        prompt = f"the template {excerpt(self._template)}" if self._template else f"column {prompt}"
        if self._answer:
            return f"the prompt is {prompt}; the answer is column {_shown(self._answer)}"
        answer = "the answer is the final assistant turn" if has_answers else "there is no answer column"
        return f"the prompt is {prompt}; {answer}"

    def split(self, location: str, record: Record) -> tuple[str | list[Message], Record]:
        """The record's prompt, and its other columns with "answer" among them if it has one."""
        columns = {name.strip(): value for name, value in record.items() if name != self._own_key}
        prompt, answer = self._prompt_value(location, record), None
        if isinstance(prompt, list):
            prompt = read_messages(prompt, location)
            if prompt and prompt[-1]["role"] == "assistant":
                answer = prompt.pop()["content"]
            spoken = [turn for turn in prompt if turn["role"] != "system"] or prompt
            empty = not any(turn["content"].strip() for turn in spoken)
        else:
            empty = not prompt.strip()
        if empty:
            raise InputError(f"{location}: the prompt is empty. Fill it in, or remove the row.")
        if self._answer:
            given = _value(record, self._answer)
            columns["answer"] = answer if given is None or given is _MISSING else given
        elif answer is not None:
            columns.setdefault("answer", answer)
        return prompt, columns

    def _prompt_value(self, location: str, record: Record) -> str | list[Any]:
        if self._template is not None:
            return self._fill_template(self._template, location, record)
        value = _value(record, self._prompt)
        if isinstance(value, list):
            return value
        text = _as_text(value, self._prompt, location, record)
        if self._input and (extra := _value(record, self._input)) is not _MISSING:
            extra = _as_text(extra, self._input, location, record)
            return f"{text}\n{extra}" if text.strip() and extra.strip() else text or extra
        return (messages_in_text(text, location) if "[" in text else None) or text

    def _fill_template(self, template: str, location: str, record: Record) -> str:
        texts = {}
        for name, column in self._fields.items():
            value = _value(record, column)
            texts[name] = (
                str(value) if isinstance(value, list | bool) else _as_text(value, column, location, record)
            )
        if not any(text.strip() for text in texts.values()):
            return ""
        return _TEMPLATE_FIELD.sub(
            lambda field: texts.get(field[1], field[0]) if field[1] is not None else field[0][0], template
        )

    def _template_fields(self, template: str, options: TaskOptions) -> dict[str, Column]:
        if options.prompt_column is not None:
            raise InputError("prompt_template and prompt_column both say what the prompt is. Keep one.")
        # Braces around anything but a name, as in \boxed{} or {"key": 1}, are text.
        names = [name for name in _TEMPLATE_FIELD.findall(template) if re.fullmatch(r"\w[\w .-]*", name)]
        if not names:
            raise InputError(
                f"prompt_template ({flag('prompt_template')}) is {excerpt(template)}, which names no column. "
                f"Put one in braces; the columns are {self._listed()}."
            )
        return {name: self._named(name, "prompt_template") for name in names}

    def _usual_prompt(self, options: TaskOptions) -> tuple[Column, Column]:
        answer = self._named(options.answer_column, "answer_column") if options.answer_column else ()
        prompt = self._usual(PROMPT_NAMES, "prompt", taken=answer)
        if not prompt:
            raise InputError(
                f"{self._first_location}: no column has a usual name for a prompt, such as 'prompt' "
                f"or 'question'. The columns are {self._listed()}. Choose one with {flag('prompt_column')}."
            )
        others = [
            column
            for column in self._present
            if column not in (prompt, answer) and fold(".".join(column)) in _USUALLY_IN_THE_PROMPT
        ]
        inputs = [column for column in others if fold(column[0]) in _ALPACA_INPUTS]
        alpaca_input = inputs[0] if inputs and fold(prompt[0]) == "instruction" else ()
        if left_out := [_shown(column) for column in others if column != alpaca_input]:
            logger.warning(
                "The model will not see column %s. To show it, build the prompt with %s.",
                " or ".join(left_out),
                flag("prompt_template"),
            )
        return prompt, alpaca_input

    def _usual(self, groups: Iterable[Sequence[str]], what: str, taken: Column) -> Column:
        free = {column: fold(".".join(column)) for column in self._present if column != taken}
        for names in groups:
            found = [column for column, name in free.items() if name in names]
            if len(found) > 1:
                raise InputError(
                    f"{self._first_location}: the {what} could be {' or '.join(map(_shown, found))}. "
                    f"The columns are {self._listed()}. Choose one with {flag(f'{what}_column')}."
                )
            if found:
                return found[0]
        return ()

    def _named(self, name: str, setting: str) -> Column:
        by_name = {".".join(column): column for column in self._present}
        found = (
            [by_name[name]]
            if name in by_name
            else [by_name[key] for key in by_name if fold(key) == fold(name)]
        )
        if len(found) == 1:
            return found[0]
        close = difflib.get_close_matches(name, by_name, n=1)
        fix = " Write {{ and }} for plain braces." if setting == "prompt_template" else ""
        raise InputError(
            f"{self._first_location}: {setting} ({flag(setting)}) names {name!r}, but the columns are "
            f"{self._listed()}.{f' Did you mean {excerpt(close[0])}?' if close else fix}"
        )

    def _listed(self) -> str:
        parents = {column[:-1] for column in self._present}
        return listed([".".join(column) for column in self._present if column not in parents])


def _columns_in(records: Iterable[Record]) -> list[Column]:
    found: dict[Column, None] = {}

    def visit(fields: Record, parent: Column) -> None:
        for name, value in fields.items():
            found[(*parent, name)] = None
            if isinstance(value, dict):
                visit(value, (*parent, name))

    for record in records:
        visit(record, ())
    return list(found)


def _value(record: Record, column: Column) -> Any:
    value: Any = record
    for key in column:
        if not isinstance(value, dict):
            return _MISSING
        if key not in value:  # This row may spell the name differently from the first ones.
            key = next((name for name in value if fold(name) == fold(key)), key)
        value = value.get(key, _MISSING)
    return value


def _as_text(value: Any, column: Column, location: str, record: Record) -> str:
    if type(value) in (str, int, float):
        return str(value)
    if value is None:
        return ""
    if value is _MISSING:
        raise InputError(
            f"{location}: this row has no column {_shown(column)}, only {listed(list(record))}. "
            "Add it, or remove the row."
        )
    raise InputError(
        f"{location}: column {_shown(column)} holds {excerpt(value)}: neither text nor chat messages. "
        "Give one record a prompt, and name a nested field with dots: --prompt-column task.text."
    )


def _shown(column: Column) -> str:
    return excerpt(".".join(column))
