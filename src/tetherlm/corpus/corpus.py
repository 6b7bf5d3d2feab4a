"""Opens a corpus, and gives its views and its tokenizer."""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np

from tetherlm.corpus.arrays import StoredArray
from tetherlm.corpus.folder import MANIFEST, FolderStore
from tetherlm.corpus.manifest import FORMAT_VERSION
from tetherlm.corpus.records import Records
from tetherlm.corpus.store import Snapshot, Store
from tetherlm.corpus.tokenizers import CharTokenizer, CorpusTokenizer, WordTokenizer
from tetherlm.corpus.windows import Windows
from tetherlm.errors import InputError, missing_extra
from tetherlm.files import expand_home
from tetherlm.readers.addresses import is_address, is_other_address
from tetherlm.text import excerpt

StoreName = str | os.PathLike[str]


def is_store(source: object) -> bool:
    """Whether `source` names a corpus store, and not files to read."""
    if not isinstance(source, str | os.PathLike):
        return False
    return is_address(os.fspath(source)) or os.path.isfile(expand_home(source) / MANIFEST)  # noqa: PTH113


def find_store(store: StoreName) -> Store:
    name = os.fspath(store) if isinstance(store, str | os.PathLike) else ""
    if is_address(name):
        try:
            from tetherlm.corpus.postgres import PostgresStore
        except ImportError:
            raise missing_extra("A PostgreSQL store", "postgres") from None
        return PostgresStore(name)
    if not name or is_other_address(name):
        raise InputError("store must be a folder, or postgresql://user@host/db#name.")
    return FolderStore(name)


def open_corpus(store: StoreName) -> "Corpus":
    """Opens a corpus. Later ingests into the store do not change what it reads.

    Args:
        store: The folder that `ingest` wrote, or postgresql://user@host/db#name.
    """
    return Corpus(find_store(store).open())


class Corpus:
    """Tokens (kind "char", "word" or "model") or prompt records (kind "records"). `len` counts them."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.manifest = manifest = snapshot.manifest
        self.name = snapshot.name
        self.kind, self.fingerprint, self.documents = manifest.kind, manifest.fingerprint, manifest.documents
        self.terminator = manifest.terminator
        self.end_id, self.unknown_id = manifest.end_id, manifest.unknown_id

    def __len__(self) -> int:
        return self.documents if self.kind == "records" else sum(self.manifest.arrays["tokens"])

    def __repr__(self) -> str:
        unit = "records" if self.kind == "records" else f"{self.kind} tokens"
        return f"<Corpus of {len(self):,} {unit}: {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._snapshot.close()

    def windows(self, context: int = 3, stride: int = 1) -> Windows:
        """Returns a view of the tokens as windows, which run across documents.

        Args:
            context: The number of ids before each label.
            stride: The distance in tokens between the starts of two windows.
        """
        self._require_tokens()
        dtype = np.min_scalar_type(self.manifest.vocabulary_size - 1)
        return Windows(StoredArray(self._snapshot, "tokens"), dtype, range(len(self)), context, stride)

    def records(self) -> Records:
        """Returns a view of the prompt records."""
        if self.kind != "records":
            raise InputError(
                f"{self.name} holds {self.kind} tokens, not prompt records. Read it with windows() or "
                "pretrain, or ingest a file of records with no tokenizer."
            )
        return Records(self._snapshot)

    @property
    def vocabulary(self) -> list[str]:
        """Each id's token, the end and unknown tokens included."""
        return self.tokenizer.vocabulary

    def encode(self, text: str) -> list[int]:
        """Returns a text's token ids, with no end token added.

        Args:
            text: Any text. The corpus's terminator in it becomes the end token.
        """
        first, *rest = text.split(self.terminator) if self.terminator else [text]
        ids = self.tokenizer.encode(first)
        for piece in rest:
            ids += [self.tokenizer.end_id, *self.tokenizer.encode(piece)]
        return ids

    def decode(self, ids: Iterable[int] | int) -> str:
        """Returns the text of token ids. An end token becomes the terminator, and spaces join words.

        Args:
            ids: One id, or one sequence of ids as a list, an array or a tensor.
        """
        tokenizer = self.tokenizer
        ids = ids.tolist() if hasattr(ids, "tolist") else ids  # arrays, tensors and their scalars
        tokens = [self._token_id(token) for token in (ids if isinstance(ids, Iterable) else [ids])]
        runs = [(ends, list(run)) for ends, run in groupby(tokens, lambda token: token == self.end_id)]
        if self.terminator:
            return "".join(
                self.terminator * len(run) if ends else tokenizer.decode(run) for ends, run in runs
            )
        return (" " if self.kind == "word" else "").join(
            tokenizer.decode(run) for ends, run in runs if not ends
        )

    @property
    def tokenizer_json(self) -> str | None:
        """The Hugging Face tokenizer's definition, for kind "model"."""
        return self._stored_tokenizer() if self.kind == "model" else None

    def has_tokenizer(self, tokenizer: Any) -> bool:
        """Returns whether the corpus was made with this tokenizer.

        Args:
            tokenizer: "char", "word", a model's name or folder, or a transformers tokenizer.
        """
        if self.kind != "model" or tokenizer in ("char", "word"):
            return self.kind == tokenizer
        from tetherlm.corpus.model_tokenizer import ModelTokenizer

        return isinstance(self.tokenizer, ModelTokenizer) and self.tokenizer.same_as(
            ModelTokenizer.load(tokenizer)
        )

    def describe(self) -> dict[str, Any]:
        """Returns the corpus's kind, size and fingerprint, as `tetherlm inspect` shows them."""
        facts = {
            "store": self.name,
            "format": FORMAT_VERSION,
            "kind": self.kind,
            "fingerprint": self.fingerprint,
        }
        if self.kind == "records":
            return facts | {"records": len(self), "bytes": self.manifest.record_bytes}
        return facts | {
            "tokens": len(self),
            "documents": self.documents,
            "terminator": self.terminator,
            "vocabulary_size": self.manifest.vocabulary_size,
            "unknown_share": self.manifest.unknown_tokens / (len(self) - self.documents),
        }

    def verify(self) -> int:
        """Checks every block, and returns their number. A damaged block raises `StoreError`."""
        return sum(StoredArray(self._snapshot, array).verify() for array in self.manifest.arrays)

    @cached_property
    def tokenizer(self) -> CorpusTokenizer:
        self._require_tokens()
        if self.kind == "model":
            from tetherlm.corpus.model_tokenizer import ModelTokenizer

            assert self.end_id is not None
            return ModelTokenizer(self._stored_tokenizer(), self.end_id)
        return (CharTokenizer if self.kind == "char" else WordTokenizer)(json.loads(self._stored_tokenizer()))

    def _token_id(self, value: Any) -> int:
        token = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(token, list | tuple):
            raise InputError(
                "decode takes one sequence of ids, and this is a batch of them. "
                "Decode each row: [corpus.decode(row) for row in batch]."
            )
        size = self.manifest.vocabulary_size
        if not (isinstance(token, int | float) and 0 <= token < size and token == int(token)):
            raise InputError(f"{excerpt(token)} is not a token id: ids run from 0 to {size - 1}.")
        return int(token)

    def _stored_tokenizer(self) -> str:
        # An append that adds to the vocabulary stores it again, so the last extent is the current one.
        array, size = StoredArray(self._snapshot, "tokenizer"), self.manifest.arrays["tokenizer"][-1]
        return array.read(len(array) - size, len(array), np.uint8).tobytes().decode()

    def _require_tokens(self) -> None:
        if self.kind == "records":
            raise InputError(
                f"{self.name} holds prompt records, not tokens. Read it with records() or grpo, or ingest "
                "again with a tokenizer."
            )
