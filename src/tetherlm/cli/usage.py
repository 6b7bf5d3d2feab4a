"""A command's --help, and the error for its missing flags."""

import shutil
import textwrap
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from tetherlm.errors import InputError
from tetherlm.settings.base import Settings, Topic, flag
from tetherlm.settings.types import Metavar

_INDENT = 32
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def help_text(kind: type[Settings], command: str, offers_json: bool) -> str:
    """An example, the required flags, and then the others by topic."""
    required = _required(kind)
    sections: dict[str, list[str]] = {title: [] for title in ("Required", *get_args(Topic))}
    for name in kind.model_fields:
        sections["Required" if name in required else kind.topic_of(name)].append(_entry(kind, name))
    sections["Options"].append(_row("--config FILE", "A TOML file of these settings. Flags override it."))
    if offers_json:
        sections["Output"].append(_row("--json", "Print JSON, for scripts."))
    shown = ["\n".join([f"{title}:", *rows]) for title, rows in sections.items() if rows]
    return "\n\n".join([f"tetherlm {command}: {kind.__doc__}", _example(kind, command), *shown])


def refuse_missing(kind: type[Settings], command: str, values: Mapping[str, object]) -> None:
    """Name every required flag that is absent from `values`, with an example."""
    missing = [name for name, others in _required(kind).items() if not values.keys() & {name, *others}]
    if missing:
        rows = "\n".join(_entry(kind, name) for name in missing)
        raise InputError(f"tetherlm {command} needs:\n{rows}\n\n{_example(kind, command)}")


def flag_type(field: FieldInfo) -> Any:
    """The type that an option's flag is parsed as."""
    annotation = _plain(field.annotation)
    if not _metavar(field):
        return annotation
    return list[str] if get_origin(annotation) is list or _metavar(field).endswith("...") else str


def _required(kind: type[Settings]) -> dict[str, list[str]]:
    """The required options in the example's order, each with those that can stand in for it."""
    fields = kind.model_fields
    always = [(name,) for name in fields if fields[name].is_required() or name == kind.positional]
    groups = sorted([*always, *kind.needs_one_of], key=lambda group: kind.example.find(flag(group[0])))
    return {name: others for name, *others in groups}


def _example(kind: type[Settings], command: str) -> str:
    return f"Example:\n  tetherlm {command} {kind.example}"


def _entry(kind: type[Settings], name: str) -> str:
    field = kind.model_fields[name]
    text, value = str(field.description), flag_type(field)
    if others := _required(kind).get(name):
        text += f" May be left out with {' or '.join(map(flag, others))}."
    if value is bool and field.default:
        return _row(flag(name), f"{text} On by default; {flag('no_' + name)} turns it off.")
    if value is bool:
        return _row(flag(name), text)
    if not field.is_required() and field.default not in (None, "", []):
        text += f" (default: {field.default})"
    value, more = (get_args(value)[0], " ...") if get_origin(value) is list else (value, "")
    shown = "|".join(get_args(value)) if get_origin(value) is Literal else _METAVARS[value]
    usage = name.upper() if name == kind.positional else f"{flag(name)} {_metavar(field) or shown}"
    return _row(usage + more, text)


def _row(usage: str, text: str) -> str:
    width = max(shutil.get_terminal_size().columns - _INDENT, 40)
    wrapped = textwrap.indent(textwrap.fill(text, width, break_on_hyphens=False), " " * _INDENT)
    usage = f"  {usage} "
    return usage + wrapped[len(usage) :] if len(usage) < _INDENT else f"{usage.rstrip()}\n{wrapped}"


def _metavar(field: FieldInfo) -> str:
    return next((one.name for one in field.metadata if isinstance(one, Metavar)), "")


def _plain(annotation: Any) -> Any:
    """The annotation without None, and without pydantic's validators."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return _plain(next(part for part in parts if part is not NoneType))
    return list[_plain(parts[0])] if origin is list else annotation  # type: ignore[misc]
