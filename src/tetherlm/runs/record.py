"""run.json: what marks a folder as a run, and says what that run is."""

import json
from pathlib import Path
from typing import Any

from tetherlm import files
from tetherlm.errors import InputError
from tetherlm.runs import strict_json

NAME = "run.json"
FORMAT = "tetherlm-run"
FORMAT_VERSION = 1


def read(folder: Path) -> dict[str, Any] | None:
    """The folder's record, or None if it has no run.json or another program's."""
    try:
        content = (folder / NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    try:
        record = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{folder / NAME} is damaged or is not tetherlm's ({error}). Repair it, or use another folder."
        ) from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    refuse_newer(folder / NAME, record.get("format_version"), FORMAT_VERSION)
    return record


def write(folder: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Replace the folder's record, and return it as stored."""
    content = strict_json.encode({"format": FORMAT, "format_version": FORMAT_VERSION, **fields}, indent=2)
    files.write_file(folder / NAME, content)
    return json.loads(content)


def refuse_newer(path: Path, version: Any, known: int) -> None:
    if not isinstance(version, int) or version > known:
        raise InputError(
            f"{path} has format version {version!r}, and this tetherlm reads up to version {known}. "
            "Upgrade tetherlm."
        )
