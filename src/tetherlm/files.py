"""Writes that happen wholly or not at all, wherever the process or the power stops."""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def partial(path: Path) -> Path:
    """Where `path` is built, or taken apart. Nothing under this name is ever read."""
    return path.with_name(f".{path.name}.partial")


def replaced(path: Path) -> Path:
    """Where a whole folder waits while its successor takes its name."""
    return path.with_name(f".{path.name}.replaced")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there. A link is deleted, never followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, draft: Path | None = None) -> None:
    draft = draft or partial(path)
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    sync(path.parent)


def write_folder(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill an empty folder, then put that folder in the place of `path`."""
    draft = partial(path)
    remove(draft)
    try:
        draft.mkdir(parents=True)
        write(draft)
        file_mode = draft.stat().st_mode & 0o666
        for item in [*draft.rglob("*"), draft]:
            if item.is_file() and not item.is_symlink():
                with suppress(OSError):  # safetensors makes its files private, whatever the umask says.
                    item.chmod(file_mode)
            sync(item)
        if path.exists():  # No portable call swaps two folders at once.
            remove(replaced(path))
            path.rename(replaced(path))
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync(path.parent)
    remove(replaced(path))
