"""A command's flags, made from its settings."""

import io
import re
import sys
from collections import Counter
from contextlib import redirect_stderr, suppress
from dataclasses import asdict, field, make_dataclass
from functools import partial
from typing import Annotated, Any, TypeVar

import tyro

from tetherlm.cli.usage import flag_type, refuse_missing
from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.readers.addresses import redact
from tetherlm.readers.config import read_toml
from tetherlm.runs import record
from tetherlm.settings import GrpoSettings, Settings, flag
from tetherlm.text import visible

_LATEX_AFTER_N = (
    "(?:eq?|eg|u|i|abla|ot(?:in)?|mid|[lg]eq|less|gtr|su[bp]seteq|ew(?:line|command)|oindent)(?![a-zA-Z])"
)

S = TypeVar("S", bound=Settings)


class _FileName(str):
    """Text that is known to be a path, where a list of strings would be the prompts themselves."""

    def __fspath__(self) -> str:
        return self


def parse_flags(kind: type[S], command: str, arguments: list[str], offers_json: bool) -> tuple[S, bool]:
    """The settings, from the flags and then from `--config`; and whether `--json` was given."""
    fields = [_field(kind, name) for name in kind.model_fields]
    fields.append(("config", Annotated[str | None, tyro.conf.DisallowNone], field(default=None)))
    if offers_json:
        fields.append(("json", bool, field(default=False)))
    shape = make_dataclass(command, fields)
    named = [
        one[2:].partition("=")[0].replace("-", "_") for one in arguments if re.match(r"--\w[\w-]*(=|$)", one)
    ]
    known = {prefix + name for name, _, _ in fields for prefix in ("", "no_")}
    kind.refuse_unknown(dict.fromkeys(name for name in named if name not in known))
    parsed = _parsed_by_tyro(shape, command, arguments)
    as_json, config = parsed.pop("json", False), parsed.pop("config")
    # A flag that repeats the default must still win over the file.
    typed = Counter(named)
    for name, value in parsed.items():
        if isinstance(value, list) and typed[name] > 1:
            raise InputError(f"{flag(name)} is given twice. Give it once, with all its values after it.")
    for name in filter(parsed.get, ("prompts", "eval_prompts", "examples", "eval_examples")):
        parsed[name] = parsed[name][0] if len(parsed[name]) == 1 else list(map(_FileName, parsed[name]))
    given = {
        name: value
        for name, value in parsed.items()
        if typed[name] or typed[f"no_{name}"] or (name == kind.positional and value)
    }
    values = (_read_config(kind, config) if config else {}) | given
    refuse_missing(kind, command, values)
    latex = "[a-z]" if _resumes_a_run_of_0_1(values) else _LATEX_AFTER_N
    for name in given.keys() & {"prompt_template", "prompt"}:
        values[name] = _with_line_breaks(given[name], latex)
    if "stop_strings" in given:
        values["stop_strings"] = [_with_line_breaks(one, latex) for one in given["stop_strings"]]
    return kind.parse(values), as_json


def _parsed_by_tyro(shape: type, command: str, arguments: list[str]) -> dict[str, Any]:
    """tyro quotes a bad argument as it is, so passwords and escapes are taken out of its complaint."""
    parse, complaint = partial(tyro.cli, shape, prog=f"tetherlm {command}"), io.StringIO()
    try:
        with redirect_stderr(io.StringIO()):
            return asdict(parse(args=arguments))
    except SystemExit:
        # It wraps long lines, so a password could not be found in them afterwards.
        with redirect_stderr(complaint), suppress(SystemExit):
            parse(args=list(map(redact, arguments)))
        sys.stderr.write(visible(complaint.getvalue()))
        raise


def _with_line_breaks(typed: str, latex: str) -> str:
    r"""A shell passes \n on as two characters. They stay if they begin a LaTeX command, such as \neq."""
    return typed if "\n" in typed else re.sub(rf"\\n(?!{latex})", "\n", typed)


def _resumes_a_run_of_0_1(values: dict[str, Any]) -> bool:
    r"""That release took \n before any small letter for LaTeX, and its runs keep the settings they had."""
    with suppress(InputError, OSError, KeyError, TypeError):  # The job itself says what is wrong there.
        stored = record.read(expand_home(values["output_dir"])) or {}
        return stored["identity"]["old_rows"] and not values.get("overwrite")
    return False


def _read_config(kind: type[Settings], path: str) -> dict[str, Any]:
    written = read_toml(path)
    values = {name.replace("-", "_"): value for name, value in written.items()}
    if len(values) < len(written):
        raise InputError(f"{path} has a setting twice, with - and with _. Keep one.")
    unknown = values.keys() - kind.model_fields.keys()
    if unknown and unknown <= GrpoSettings.model_fields.keys():
        raise InputError(f"{path}: {min(unknown)} is a setting of grpo, but not of this command. Remove it.")
    try:
        kind.refuse_unknown(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return values


def _field(kind: type[Settings], name: str) -> tuple[str, Any, Any]:
    # A required setting may come from the config file, so none is required of the parser.
    marks = [tyro.conf.Positional] if name == kind.positional else []
    annotation = flag_type(kind.model_fields[name])
    if annotation is bool:
        return name, bool, field(default=False)
    return name, Annotated[(annotation | None, tyro.conf.DisallowNone, *marks)], field(default=None)
