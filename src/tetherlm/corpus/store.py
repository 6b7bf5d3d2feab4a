"""The interface of a storage back end, which puts blocks, gets blocks and publishes a manifest."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tetherlm.corpus.manifest import Manifest


class Snapshot(Protocol):
    """A corpus as it was when opened, whatever is written to its store afterwards."""

    name: str
    manifest: Manifest

    def get(self, array: str, numbers: Sequence[int]) -> Iterable[bytes]: ...

    def close(self) -> None: ...


class Transaction(Protocol):
    """An exclusive write to a corpus. Readers see nothing of it until `publish`."""

    exists: bool

    def begin(self, base: Manifest) -> None:
        """New blocks will follow those that `base` lists, in its generation."""

    def put(self, array: str, number: int, block: bytes) -> None:
        """Each array's blocks come in order."""

    def publish(self, manifest: Manifest) -> None: ...


class Store(Protocol):
    name: str

    def open(self) -> Snapshot: ...

    def transaction(self) -> AbstractContextManager[Transaction]: ...
