"""Checkpoints: folders that appear whole, carry checksums, and are verified before use."""

import errno
import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tetherlm import files
from tetherlm.errors import InputError, RunError
from tetherlm.runs import migrations, record
from tetherlm.runs.logs import Mark
from tetherlm.runs.record import ESSENTIAL, refuse_newer
from tetherlm.text import first_line

logger = logging.getLogger(__name__)

FOLDER = "checkpoints"
MANIFEST = "checkpoint.json"
# With these two, a checkpoint can be used as a model. Users may edit the first, so it has no checksum.
START, SIDE_FILES = "start.json", "side-files"
FORMAT_VERSION = 3
# When a checkpoint is written again, these go with the old one. Files that a user has put there stay.
_OURS = re.compile(r"(state|shard|gradient)-.*\.safetensors|side-files|copy-of-(model|reference)")
# The second form is whole too: it is left by a kill while a step is saved for the second time.
_WHOLE_NAME = re.compile(r"step-(\d+)|\.step-(\d+)\.replaced")


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    state: dict[str, Any]
    log_marks: dict[str, Mark] = field(default_factory=dict, repr=False)


class _Start(BaseModel):
    """What start.json must have."""

    model: str | None
    lora_r: int
    lora_alpha: float
    lora_target_modules: list[str] | None
    causal_class: bool


class _DamagedError(Exception):
    """Says what is wrong with one checkpoint."""


def write(
    path: Path,
    step: int,
    state: dict[str, Any],
    log_marks: dict[str, Mark],
    run_record: Mapping[str, Any],
    write_files: Callable[[Path], object],
) -> None:
    def write_with_manifest(folder: Path) -> None:
        write_files(folder)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "state": state,
            "logs": log_marks,
            "run": {name: run_record[name] for name in ESSENTIAL if name in run_record},
            "files": {
                path.relative_to(folder).as_posix(): _describe(path) for path in paths if path.name != START
            },
        }
        (folder / MANIFEST).write_text(json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=2))

    files.write_folder(
        path, write_with_manifest, keep=lambda old: not _OURS.fullmatch(old.relative_to(path).parts[0])
    )


def path_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}"


def keep_newest(run: Path, kept: int) -> None:
    for _, path in _newest_first(run)[kept:]:
        _discard(path)


def latest(run: Path) -> Checkpoint | None:
    """The newest checkpoint that verifies, or None if there is no checkpoint at all."""
    damage: list[str] = []
    for step, path in _newest_first(run):
        try:
            checkpoint = _load(step, path)
        except _DamagedError as problem:
            damage.append(f"{path.name}: {problem}")
            continue
        if damage:
            logger.warning(
                "A checkpoint in %s is damaged (%s). Resuming from step %d.", run, "; ".join(damage), step
            )
        return checkpoint
    if damage:
        raise RunError(
            f"Every checkpoint in {run / FOLDER} is damaged ({'; '.join(damage)}). "
            "Restore one from a copy, or start again with --overwrite."
        )
    return None


def verified(path: Path) -> Checkpoint:
    """The checkpoint in this folder, whatever its name."""
    try:
        return _load(_read_manifest(path / MANIFEST)["step"], path)
    except _DamagedError as problem:
        raise InputError(f"The checkpoint {path} is damaged: {problem}. Use another.") from None


def state_of(path: Path) -> dict[str, Any]:
    """Of the checkpoint in this folder, whose other files are not verified. It is empty if there is none."""
    with suppress(_DamagedError, OSError):
        return _read_manifest(path / MANIFEST)["state"]
    return {}


def read_start(path: Path) -> tuple[dict[str, Any], Path | None]:
    """What makes a checkpoint's weights a model, and the folder with its config and tokenizer."""
    if not (path / START).exists():
        return migrations.start_from_run(path, (record.read(path.parent.parent) or {}).get("settings"))
    try:
        start = migrations.migrate_start(json.loads((path / START).read_bytes()))
        _Start.model_validate(start, strict=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path / START} is damaged ({first_line(error)}). Undo any edit of it.") from None
    return start, path / SIDE_FILES


def copy_of_record(run: Path) -> dict[str, Any] | None:
    """What the newest readable manifest keeps of run.json, which is only the step in older ones.

    None means that there is no such manifest, and so no sign that the folder is ours.
    """
    for step, path in _newest_first(run):
        with suppress(_DamagedError, FileNotFoundError, NotADirectoryError):
            return _read_manifest(path / MANIFEST).get("run", {}) | {"checkpoint_step": step}
    return None


def clear_after(run: Path, last_step: int) -> None:
    """Delete unfinished saves, and the checkpoints of steps that will be taken again."""
    for path in list((run / FOLDER).glob(".*step-*.partial")):
        files.remove(path)
    for step, path in _newest_first(run):
        if step > last_step:
            _discard(path)


def _newest_first(run: Path) -> list[tuple[int, Path]]:
    names = [(_WHOLE_NAME.fullmatch(path.name), path) for path in (run / FOLDER).glob("*step-*")]
    return sorted(((int(name[1] or name[2]), path) for name, path in names if name), reverse=True)


def _discard(path: Path) -> None:
    # Renamed first, so that a kill never leaves half a checkpoint under a whole one's name.
    files.remove(path.rename(files.partial(path)))


def _load(step: int, path: Path) -> Checkpoint:
    try:
        manifest = _read_manifest(path / MANIFEST)
        if manifest["step"] != step:
            raise _DamagedError(f"it holds step {manifest['step']}")
        for name, expected in manifest["files"].items():
            if (size := (path / name).stat().st_size) != expected["bytes"]:
                raise _DamagedError(f"{name} has {size:,} bytes, not {expected['bytes']:,}")
            if _describe(path / name) != expected:
                raise _DamagedError(f"{name} fails its checksum")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _DamagedError(f"{Path(error.filename).name} is missing") from None
    except OSError as error:
        if error.errno != errno.EIO:  # A missing permission, say, is no reason to give up a checkpoint.
            raise
        raise _DamagedError("the disk cannot read it") from None
    return Checkpoint(step, path, manifest["state"], manifest["logs"])


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.pop("crc32", None) != _checksum(manifest):
        raise _DamagedError(f"{MANIFEST} fails its checksum")
    refuse_newer(path, manifest["format_version"], FORMAT_VERSION)
    return migrations.migrate_manifest(manifest)


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _describe(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return {"bytes": size, "crc32": checksum}
