"""The folder back end."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tetherlm.corpus.block_files import BlockFiles, FileSnapshot
from tetherlm.corpus.manifest import Manifest, damaged
from tetherlm.errors import InputError, StoreError
from tetherlm.files import expand_home, locked, sync, write_file

MANIFEST = "tetherlm-corpus.json"
_DRAFT = "tetherlm-corpus.draft"
_LOCK = "tetherlm-corpus.lock"
_BLOCK_FILE = re.compile(r"[0-9a-f]{16}\.(tokens|tokenizer|records|ends)\.(blocks|index)")


def _paths(folder: Path, generation: str, array: str) -> tuple[Path, Path]:
    return folder / f"{generation}.{array}.blocks", folder / f"{generation}.{array}.index"


def is_store_file(name: str) -> bool:
    return name in (MANIFEST, _DRAFT, _LOCK) or _BLOCK_FILE.fullmatch(name) is not None


class FolderSnapshot(FileSnapshot):
    def __init__(self, name: str, folder: Path, manifest: Manifest) -> None:
        super().__init__(name, manifest, {})
        self._folder = folder
        for array in manifest.arrays:
            blocks, index = _paths(folder, manifest.generation, array)
            try:
                self.files[array] = BlockFiles(blocks.open("rb", 0), index.open("rb", 0))
            except FileNotFoundError as error:
                raise damaged(error.filename, "is missing: the corpus was replaced or damaged") from None
            self.files[array].checked_size(manifest.block_count(array))

    def __reduce__(self) -> tuple[Any, ...]:
        # How a DataLoader's spawned workers get the same snapshot.
        return FolderSnapshot, (self.name, self._folder, self.manifest)


class FolderStore:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = expand_home(name).absolute()

    def open(self) -> FolderSnapshot:
        try:
            while True:
                published = (self._folder / MANIFEST).read_bytes()
                manifest = Manifest.from_bytes(published, str(Path(self.name, MANIFEST)))
                try:
                    return FolderSnapshot(self.name, self._folder, manifest)
                except StoreError:
                    # A writer may have replaced the corpus between those two steps.
                    if (self._folder / MANIFEST).read_bytes() == published:
                        raise
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.name} holds no corpus. Make one with: tetherlm ingest FILE --store FOLDER"
            ) from None
        except OSError as error:
            raise StoreError(f"cannot read {self.name}: {error.strerror}.") from None

    @contextmanager
    def transaction(self) -> Iterator["FolderTransaction"]:
        with ExitStack() as stack:
            try:
                self._refuse_unrelated_folder()
                stack.enter_context(locked(self._folder, _LOCK, self._in_use))
            except OSError as error:
                raise InputError(
                    f"store {self.name} cannot be used as a folder: {error.strerror}. Choose another."
                ) from None
            transaction = FolderTransaction(self._folder)
            stack.callback(transaction.clean_up)
            yield transaction

    def _refuse_unrelated_folder(self) -> None:
        names = [path.name for path in self._folder.iterdir()] if self._folder.exists() else []
        others = sorted(name for name in names if not is_store_file(name))
        if others and MANIFEST not in names:
            raise InputError(
                f"store {self.name} is not a corpus and holds other things, such as {others[0]!r}. "
                "Choose a new or empty folder."
            )

    def _in_use(self, holder: str) -> str:
        return f"another ingest is writing to {self.name} ({holder}). Wait for it to end."


class FolderTransaction:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, BlockFiles] = {}
        self.exists = (folder / MANIFEST).exists()

    def begin(self, base: Manifest) -> None:
        self.clean_up()  # A killed ingest may have left files that take the room this one needs.
        self._base = base

    def put(self, array: str, number: int, block: bytes) -> None:
        if array not in self._files:
            self._files[array] = self._continue(self._base.generation, array, number)
        self._files[array].put(block)

    def publish(self, manifest: Manifest) -> None:
        for files in self._files.values():
            for file in files.blocks, files.index:
                file.flush()
                sync(Path(file.name))
        sync(self._folder)
        write_file(self._folder / MANIFEST, manifest.to_bytes(), draft=self._folder / _DRAFT)

    def clean_up(self) -> None:
        """Remove those of our own files and blocks that the published manifest does not list."""
        for files in self._files.values():
            files.close()
        (self._folder / _DRAFT).unlink(missing_ok=True)
        try:
            manifest = Manifest.from_bytes((self._folder / MANIFEST).read_bytes(), MANIFEST)
        except FileNotFoundError:
            manifest = Manifest(generation="none")
        except (StoreError, InputError):
            return  # There is no telling which blocks an unreadable manifest needs.
        for path in self._folder.iterdir():
            if _BLOCK_FILE.fullmatch(path.name) and not path.name.startswith(manifest.generation):
                path.unlink()
        for array in self._files.keys() & manifest.arrays.keys():
            with suppress(StoreError):  # A damaged corpus stays as it is.
                self._continue(manifest.generation, array, manifest.block_count(array)).close()

    def _continue(self, generation: str, array: str, count: int) -> BlockFiles:
        blocks, index = _paths(self._folder, generation, array)
        files = BlockFiles(blocks.open("a+b", 1 << 20), index.open("a+b"))
        files.continue_after(count)
        return files
