"""The files of a model or an adapter: a folder, or a name on the Hugging Face Hub."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash
from transformers.utils import cached_file

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.text import first_line

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None

    @classmethod
    def named(cls, name: str) -> "Repository":
        """An adapter records where its base model is, so a folder gets a name that holds from anywhere."""
        folder = expand_home(name)
        if is_missing_folder(name):
            raise InputError(f"Cannot load the model {name!r}: there is no such folder. Check the path.")
        if not folder.exists():
            return cls(name)
        if not any((folder / config).exists() for config in ("config.json", "adapter_config.json")):
            raise InputError(f"{name!r} holds no config.json. Give the folder that save_pretrained() wrote.")
        return cls(str(folder.resolve()))

    def file(self, name: str) -> Path | None:
        """Downloaded if need be. None if there is no such file."""
        with self.explained():
            found = cached_file(
                self.name,
                name,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
        return Path(found) if found else None

    def weight_files(self) -> list[Path]:
        """Refuses other formats here, since transformers would ask the Hub to convert them."""
        if single := self.file(WEIGHTS):
            return [single]
        if not (index := self.file(WEIGHTS_INDEX)):
            raise InputError(
                f"Cannot load the model {self.name!r}: it has no {WEIGHTS}. Weights must be safetensors, "
                "since other formats can run code as they load. If you trust it, load it with transformers "
                "and save it again."
            )
        with self.explained():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return list(filter(None, map(self.file, names)))

    def fingerprint(self, config: str) -> str:
        digest = xxhash.xxh3_128(config.encode())
        for path in self.weight_files():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)  # type: ignore[arg-type, return-value]
        return digest.hexdigest()

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # transformers, its hub and safetensors share no base class
            reason = first_line(error)
            fix = "Give a model's folder, or its Hugging Face name (a gated one needs `hf auth login`)."
            if "trust_remote_code" in str(error):
                reason, fix = "it comes with code of its own", "If you trust it, pass --trust-remote-code."
            raise InputError(f"Cannot load the model {self.name!r}: {reason}. {fix}") from error


def is_missing_folder(name: str) -> bool:
    """Whether `name` can only be a path, and leads nowhere."""
    folder = expand_home(name)
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or (folder.parent / "run.json").exists()
    return not name or (is_path and not folder.exists())
