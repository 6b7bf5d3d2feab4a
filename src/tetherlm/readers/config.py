"""The TOML config file, decoded as any other text is."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from tetherlm.errors import InputError
from tetherlm.readers.decoding import decode
from tetherlm.readers.paths import existing_path, unreadable
from tetherlm.readers.records import too_deep
from tetherlm.text import excerpt

MAX_CONFIG_BYTES = 2**20
# tomllib's time grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    r"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){64}""", re.MULTILINE
)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = os.fspath(path)
    try:
        with Path(existing_path(name)).open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise unreadable(name, error) from None
    if len(data) > MAX_CONFIG_BYTES:
        raise InputError(f"{name} is over 1 MiB, too large for a config file. Check the path.")
    text = "".join(decode([data], name, None, fix="Save the file as UTF-8.")).removesuffix("\x1a")
    if _DEEP_KEY.search(text):
        raise too_deep(name)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep(name) from None
    except ValueError as error:
        raise _invalid(name, text, str(error)) from None


def _invalid(name: str, text: str, message: str) -> InputError:
    lines = text.rstrip("\n").split("\n")
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", message)
    number = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
    reason, line = message[: place.start() if place else 60], lines[number - 1].strip()
    fix = 'Write name = value, with text in quotes: kl = "k1-reward".'
    if "overwrite" in reason:
        reason, fix = "it is set twice", "Keep one."
    elif re.search("[“”‘’]", line):
        fix = "Use straight quotation marks."
    elif line.startswith("```"):
        fix = "Remove the Markdown fence around the settings."
    elif "\xa0" in lines[number - 1]:
        fix = "Replace the no-break space with a plain one."
    elif "\\" in line:
        fix = "Put text that has backslashes in single quotes: 'C:\\data'."
    elif re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        fix = "Write true and false in lower case."
    elif re.search(r"=\s*-?(\d+,\d|\.\d|0\d)", line):
        fix = "Write numbers like 0.5, 1000 or 1e-6."
    return InputError(
        f"{name}, line {number}: {excerpt(line)} is not valid TOML ({reason[:1].lower()}{reason[1:]}). {fix}"
    )
