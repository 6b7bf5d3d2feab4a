"""Expands paths and folders into files, and explains a path that does not exist."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tetherlm.errors import InputError
from tetherlm.readers.addresses import is_address, is_other_address

STANDARD_INPUT = "-"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|md|gz|bz2|xz|toml)$", re.IGNORECASE)


def expand_paths(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The files in `paths`, in the order given; a folder's are sorted, without hidden files or runs."""
    files: list[str] = []
    for given in paths:
        name = os.fspath(given)
        path = existing_path(name)
        if name != STANDARD_INPUT and os.path.isdir(path):  # noqa: PTH112
            found = sorted(_files_under(Path(path), frozenset()))
            if not found:
                raise InputError(f"The folder {name} holds no files. Name a file, or a folder that has some.")
            files += map(str, found)
        else:
            files.append(path)
    return files


def existing_path(name: str) -> str:
    """`name` with ~ expanded, or the error that says why there is no such file."""
    if name == STANDARD_INPUT:
        return name
    path = os.path.expanduser(name)  # noqa: PTH111  (Path would turn "./-" into "-", and "" into ".")
    try:
        os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise InputError(_why_missing(name, Path(path))) from None
    except OSError as error:
        raise unreadable(name, error) from None
    return path


def open_file(name: str) -> BinaryIO:
    try:
        return Path(existing_path(name)).open("rb")
    except OSError as error:
        raise unreadable(name, error) from None


def unreadable(name: str, error: Exception) -> InputError:
    reason = getattr(error, "strerror", None) or error
    return InputError(f"Cannot read {name}: {reason}. Check the path and its permissions.")


def _files_under(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    try:
        entries = [(entry, entry.is_dir()) for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise unreadable(str(folder), error) from None
    for entry, is_folder in entries:
        if is_folder and _is_a_run(entry):
            continue
        if is_folder:
            yield from _files_under(entry, ancestors | {folder.resolve()})
        else:
            yield Path(existing_path(str(entry)))


def _is_a_run(folder: Path) -> bool:
    """An output folder may lie inside the folder that its run reads."""
    return (folder / "run.json").is_file() and any(
        (folder / name).exists() for name in ("metrics.jsonl", ".lock")
    )


def _why_missing(name: str, path: Path) -> str:
    if is_address(name) or is_other_address(name):
        start = re.split(r"(?<=://)|(?<==)|(?<=:/)(?!/)", name)[0]  # The rest may hold a password.
        return (
            f"{start}... is an address, not a file. Download the data and pass the file's path. "
            "A PostgreSQL store is written postgresql://user@host/db#name."
        )
    try:
        neighbours = [entry.name for entry in path.parent.iterdir()]
    except (OSError, ValueError):
        neighbours = []
    if close := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75):
        return f"There is no file {name!r}. Did you mean {str(path.parent / close[0])!r}?"
    if _HUB_NAME.fullmatch(name) and not _FILE_ENDING.search(name) and not neighbours:
        dataset = f"datasets.load_dataset({name!r}, split='train')"
        return (
            f"There is no file {name!r}. If that is a data set on the Hugging Face Hub, save it first with "
            f"{dataset}.to_json('data.jsonl') and pass data.jsonl, or in Python pass prompts={dataset}. "
            "Some also need a config's name after their own, as openai/gsm8k needs 'main'."
        )
    return f"There is no file {name!r}. Check the path; the working folder is {Path.cwd()}."
