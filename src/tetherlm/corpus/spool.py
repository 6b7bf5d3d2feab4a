"""The temporary back end. Its files have no name, so they vanish however the process ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from tempfile import TemporaryFile, gettempdir
from typing import Any

from tetherlm.corpus.block_files import BlockFiles, FileSnapshot
from tetherlm.corpus.manifest import Manifest


class SpoolSnapshot(FileSnapshot):
    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's spawned workers have no path to open, so they are handed the descriptors.
        handles = {
            array: (DupFd(files.blocks.fileno()), DupFd(files.index.fileno()))
            for array, files in self.files.items()
        }
        return _receive, (self.name, self.manifest, handles)


def _receive(name: str, manifest: Manifest, handles: dict[str, tuple[Any, Any]]) -> SpoolSnapshot:
    files = {
        array: BlockFiles(os.fdopen(blocks.detach(), "rb", 0), os.fdopen(index.detach(), "rb", 0))
        for array, (blocks, index) in handles.items()
    }
    return SpoolSnapshot(name, manifest, files)


class SpoolStore:
    """It is written only once, so it is also its own transaction."""

    exists = False

    def __init__(self) -> None:
        self.name = f"a temporary corpus in {gettempdir()}"
        self._files: dict[str, BlockFiles] = {}

    def open(self) -> SpoolSnapshot:
        return SpoolSnapshot(self.name, self._manifest, self._files)

    @contextmanager
    def transaction(self) -> Iterator["SpoolStore"]:
        yield self

    def begin(self, base: Manifest) -> None:
        self._files = {}

    def put(self, array: str, number: int, block: bytes) -> None:
        if array not in self._files:
            self._files[array] = BlockFiles(TemporaryFile(), TemporaryFile())  # noqa: SIM115
        self._files[array].put(block)

    def publish(self, manifest: Manifest) -> None:
        for files in self._files.values():
            files.blocks.flush()
            files.index.flush()
        self._manifest = manifest
