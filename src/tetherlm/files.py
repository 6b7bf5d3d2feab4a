"""Atomic writes of files and folders, which survive a kill or a power cut, and locks on folders."""

import errno
import logging
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tetherlm.errors import InputError

logger = logging.getLogger(__name__)

Keep = Callable[[Path], bool]
# What network and FUSE mounts answer when they cannot lock a file or sync a folder.
_UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


def expand_home(name: str | os.PathLike[str]) -> Path:
    """As in a shell, ~ is the home folder, and the ~name of an unknown user stays as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's raises for an unknown user)


def partial(path: Path) -> Path:
    """The temporary name of `path` while it is written or deleted. Nothing under this name is ever read."""
    return path.with_name(f".{path.name}.partial")


def replaced(path: Path) -> Path:
    """The temporary name of an old folder while a new one takes its place."""
    return path.with_name(f".{path.name}.replaced")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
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


def write_folder(path: Path, write: Callable[[Path], object], keep: Keep | None = None) -> None:
    """Have `write` fill an empty folder, then put that folder in the place of `path`.

    What only the old folder had is moved into the new one, if `keep` accepts its path there.
    """
    draft = partial(path)
    remove(draft)
    finish_replacing(path, keep)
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
            path.rename(replaced(path))
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync(path.parent)
    finish_replacing(path, keep)


def finish_replacing(path: Path, keep: Keep | None) -> None:
    """The last step of `write_folder`, which also repairs what a kill in the middle of it left."""
    old = replaced(path)
    if old.exists() and not path.exists():
        old.rename(path)
    elif keep and old.is_dir():
        _move_missing(old, path, keep)
    remove(old)


def _move_missing(old: Path, new: Path, keep: Keep) -> None:
    if old.is_symlink():  # It leads to a folder that is not ours to empty.
        return
    for item in list(old.iterdir()):
        target = new / item.name
        if item.is_dir() and target.is_dir():
            _move_missing(item, target, keep)
        elif not os.path.lexists(target) and keep(target):
            item.rename(target)
    sync(new)


@contextmanager
def locked(folder: Path, lock_name: str, refusal: Callable[[str], str]) -> Iterator[None]:
    """Be the only writer in `folder`. It is made if need be, and removed again if it stays empty.

    The system holds the lock, so it ends when its process does. `refusal` makes the error from the holder.
    """
    from filelock import FileLock, Timeout

    path = folder.absolute() / lock_name
    created = [parent for parent in path.parents if not parent.exists()]
    # A soft lock would outlive a killed run on another machine, and keep it from resuming.
    lock = FileLock(
        path, blocking=False, thread_local=False, fallback_to_soft=False, on_acquired=_write_holder
    )
    try:
        try:
            lock.acquire()
        except Timeout:
            holder = "another process"
            with suppress(OSError):
                holder = path.read_text(errors="replace") or holder
            raise InputError(refusal(holder)) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            logger.warning("%s is on a disk without locks: let only one command write to it.", folder)
            path.unlink(missing_ok=True)
        yield
    finally:
        with suppress(OSError):
            if lock.is_locked:  # It is not in a forked child, which must leave the parent's lock alone.
                path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in created:
                parent.rmdir()


def _write_holder(lock_descriptor: int) -> None:
    with suppress(OSError):  # The name is only for the error that another writer gets.
        os.ftruncate(lock_descriptor, 0)
        os.write(lock_descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
