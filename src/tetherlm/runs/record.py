"""run.json: what marks a folder as a run, and says what that run is."""

import json
from datetime import date, datetime
from pathlib import Path
from typing import Any

from tetherlm import files
from tetherlm.errors import InputError
from tetherlm.runs import migrations, strict_json
from tetherlm.text import first_line

NAME = "run.json"
FORMAT = "tetherlm-run"
FORMAT_VERSION = 2
# What cannot be worked out again, so that each checkpoint keeps a copy.
ESSENTIAL = ("kind", "id", "identity")
_FIELD_TYPES = {
    **dict.fromkeys(("kind", "id", "status", "device", "path"), str),
    **dict.fromkeys(("total_steps", "checkpoint_step", "repaired_after", "peak_memory"), int),
    **dict.fromkeys(("identity", "settings", "versions", "plan", "scoring", "result"), dict),
    "warnings": list,
}


class DamagedRecordError(InputError):
    """run.json is there, but does not say what the run is."""


def read(folder: Path) -> dict[str, Any] | None:
    """The folder's record, or None if it has no run.json or another program's.

    A field that is null or of the wrong type is left out.
    """
    try:
        record = json.loads((folder / NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, first_line(error)) from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    if not isinstance(record.get("format_version"), int):
        raise _damaged(folder, "it has no format_version")
    refuse_newer(folder / NAME, record["format_version"], FORMAT_VERSION)
    try:
        datetime.fromisoformat(record.get("started") or date.min.isoformat())
    except (TypeError, ValueError):
        raise _damaged(folder, "its `started` is no date") from None
    if not isinstance(record.get("kind"), str):
        raise _damaged(folder, "it has no kind")
    typed = {
        name: value for name, value in record.items() if isinstance(value, _FIELD_TYPES.get(name, object))
    }
    return migrations.migrate_record(typed) if record["format_version"] < FORMAT_VERSION else typed


def write(folder: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Replace the folder's record, and return it as stored."""
    content = strict_json.encode({"format": FORMAT, **fields, "format_version": FORMAT_VERSION}, indent=2)
    files.write_file(folder / NAME, content)
    return json.loads(content)


def refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise InputError(
            f"{path} has format version {version!r}, and this tetherlm reads up to version {known}. "
            "Upgrade tetherlm."
        )


def _damaged(folder: Path, problem: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"{folder / NAME} is damaged or is not tetherlm's ({problem}). Repair it, or use another folder."
    )
