"""Writes a corpus atomically, from files, strings or records."""

import copy
import errno
import hashlib
import json
import logging
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tetherlm.corpus.arrays import ArrayWriter
from tetherlm.corpus.corpus import Corpus, StoreName, find_store
from tetherlm.corpus.documents import parse_terminator, split_documents
from tetherlm.corpus.manifest import Manifest
from tetherlm.corpus.records import write_records
from tetherlm.corpus.sources import Files, FileSource, OnProgress, string_sources
from tetherlm.corpus.spool import SpoolStore
from tetherlm.corpus.store import Store, Transaction
from tetherlm.corpus.tokenizers import CharTokenizer, CorpusTokenizer, WordTokenizer
from tetherlm.corpus.views import checked_int
from tetherlm.errors import InputError, StoreError

logger = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 65536
_STORAGE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO}


def ingest(
    files: Files = (),
    store: StoreName = "",
    *,
    texts: Iterable[str] | None = None,
    tokenizer: Any = None,
    terminator: str | None = None,
    vocab_size: int | None = None,
    append: bool = False,
    replace: bool = False,
    encoding: str | None = None,
    on_progress: OnProgress | None = None,
) -> Corpus:
    """Stream files, or `texts` (each string a document), into a store, and open it.

    With no `tokenizer`, text becomes characters and files of records become prompt records.
    An append takes the corpus's own tokenizer and terminator.
    """
    if append and replace:
        raise InputError("append and replace are both set. Choose one.")
    if texts is not None and files:
        raise InputError("files and texts are both given. Ingest one, then the other with append=True.")
    if isinstance(texts, str):
        raise InputError("texts is one string. Pass a list of documents: texts=[text].")
    target, options = find_store(store), _TextOptions(tokenizer, parse_terminator(terminator), vocab_size)
    if texts is not None:
        with _writing(target, append, replace) as writer:
            writer.add_text(string_sources(texts, on_progress), options)
    else:
        with (
            closing(FileSource(files, encoding, on_progress)) as source,
            _writing(target, append, replace) as writer,
        ):
            writer.add_files(source, options)
    return Corpus(target.open())


def spool_text(
    files: Files,
    *,
    tokenizer: Any = "char",
    terminator: str | None = None,
    vocab_size: int | None = None,
    encoding: str | None = None,
    on_progress: OnProgress | None = None,
    reads_raw: bool = False,
) -> Corpus:
    """A temporary corpus of tokens, which leaves nothing behind."""
    chosen_size = None if vocab_size == DEFAULT_VOCAB_SIZE else vocab_size
    options = _TextOptions(tokenizer or "char", parse_terminator(terminator), chosen_size)
    store = SpoolStore()
    with closing(FileSource(files, encoding, on_progress, reads_raw)) as source, _writing(store) as writer:
        writer.add_files(source, options)
    return Corpus(store.open())


def spool_records(located_rows: Iterable[tuple[str, Mapping[str, Any]]]) -> Corpus:
    """A temporary corpus of (location, record) pairs, which leaves nothing behind."""
    store = SpoolStore()
    with _writing(store) as writer:
        writer.add_records(located_rows)
    return Corpus(store.open())


@dataclass
class _TextOptions:
    tokenizer: Any
    terminator: str | None
    vocab_size: int | None

    def warn_vocab_size_ignored(self, reason: str) -> None:
        if self.vocab_size is not None:
            logger.warning("--vocab-size %s has no effect: %s.", self.vocab_size, reason)


@contextmanager
def _writing(store: Store, append: bool = False, replace: bool = False) -> Iterator["_CorpusWriter"]:
    publishing = False
    try:
        with store.transaction() as transaction, ExitStack() as stack:
            if transaction.exists and not (append or replace):
                raise InputError(
                    f"{store.name} already holds a corpus. Set --append to add to it, or --replace."
                )
            earlier = stack.enter_context(Corpus(store.open())) if append and transaction.exists else None
            writer = _CorpusWriter(transaction, earlier)
            yield writer
            publishing = True
            transaction.publish(writer.manifest)
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS and not publishing:
            raise  # It comes from the caller's own iterable.
        raise StoreError(
            f"cannot write {store.name}: {error.strerror}. Any earlier corpus is unchanged. Check the space "
            "and permissions there and in the temporary folder (TMPDIR), and try again."
        ) from error


class _CorpusWriter:
    """Writes a new corpus, or appends to the `earlier` one."""

    def __init__(self, transaction: Transaction, earlier: Corpus | None) -> None:
        self._transaction, self._earlier = transaction, earlier
        self.manifest = copy.deepcopy(earlier.manifest) if earlier else Manifest(secrets.token_hex(8))
        transaction.begin(self.manifest)

    def add_files(self, source: FileSource, options: _TextOptions) -> None:
        as_text = options.tokenizer is not None or options.terminator is not None
        if not as_text and (self._earlier.kind == "records" if self._earlier else source.holds_records()):
            options.warn_vocab_size_ignored("it is for --tokenizer word, and prompt records have no tokens")
            # Lines of plain text become records with one column, which must be the store's own.
            takes_lines = self._earlier is not None and "prompt" in self._earlier.records().sample(1)[0]
            self.add_records(source.records(refuse_text=not takes_lines))
            return
        if options.terminator:  # Files are read with \n for every kind of line end.
            options.terminator = options.terminator.replace("\r\n", "\n").replace("\r", "\n")
        self.add_text(source.texts(refuse_records=not as_text), options)

    def add_records(self, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
        self.manifest.kind = "records"
        self._extend_fingerprint(write_records(rows, self._transaction, self.manifest))

    def add_text(self, sources: Iterable[Iterable[str]], options: _TextOptions) -> None:
        manifest, tokenizer = self.manifest, self._tokenizer(options)
        if not self._earlier:
            manifest.terminator = options.terminator
        elif options.terminator not in (None, manifest.terminator):
            raise InputError(
                f"terminator is {options.terminator!r}, but {self._earlier.name} was made with "
                f"{manifest.terminator or 'none'!r}. Leave it out when appending."
            )
        documents = split_documents(sources, manifest.terminator)
        digest = self._write_tokens(tokenizer, tokenizer.stream(documents))
        if manifest.terminator and manifest.documents == 1:
            logger.warning(
                "The terminator %r divides nothing: the text is one document.", manifest.terminator
            )
        if len(tokenizer.vocabulary) != manifest.vocabulary_size:
            stored = ArrayWriter(self._transaction, manifest, "tokenizer")
            stored.write(np.frombuffer(tokenizer.to_json().encode(), np.uint8))
            stored.finish()
        manifest.kind, manifest.vocabulary_size = tokenizer.kind, len(tokenizer.vocabulary)
        manifest.end_id, manifest.unknown_id = tokenizer.end_id, tokenizer.unknown_id
        self._extend_fingerprint(digest + json.dumps(tokenizer.vocabulary).encode())

    def _tokenizer(self, options: _TextOptions) -> CorpusTokenizer:
        wanted = options.tokenizer
        if self._earlier:
            tokenizer = self._earlier.tokenizer
            if wanted is not None and not self._earlier.has_tokenizer(wanted):
                raise InputError(
                    f"tokenizer is {getattr(wanted, 'name_or_path', wanted)!r}, but {self._earlier.name} was "
                    f"made with another ({tokenizer.kind}). Leave it out when appending, or use --replace."
                )
        elif wanted in (None, "char", "word"):
            tokenizer = WordTokenizer() if wanted == "word" else CharTokenizer()
        else:
            from tetherlm.corpus.model_tokenizer import ModelTokenizer

            tokenizer = ModelTokenizer.load(wanted)
        if isinstance(tokenizer, WordTokenizer):
            # A vocabulary that has left words out is at its limit, until the user raises that.
            limit = len(tokenizer.vocabulary) - 2 if self.manifest.unknown_tokens else DEFAULT_VOCAB_SIZE
            tokenizer.limit = (
                limit if options.vocab_size is None else checked_int("vocab_size", options.vocab_size, 1)
            )
            if tokenizer.limit < (words := len(tokenizer.vocabulary) - 2):
                options.warn_vocab_size_ignored(f"the corpus keeps the {words:,} words that it already has")
        else:
            options.warn_vocab_size_ignored(
                f"it is for --tokenizer word, and these are {tokenizer.kind} tokens"
            )
        return tokenizer

    def _write_tokens(self, tokenizer: CorpusTokenizer, stream: Iterable[np.ndarray]) -> bytes:
        tokens = ArrayWriter(self._transaction, self.manifest, "tokens")
        after_end = True
        for ids in filter(len, stream):
            ends = ids == tokenizer.end_id
            empty = ends & np.append(after_end, ends[:-1])  # A document with no tokens is left out.
            after_end = bool(ends[-1])
            tokens.write(ids[~empty] if empty.any() else ids)
            self.manifest.documents += int(np.count_nonzero(ends) - np.count_nonzero(empty))
            if tokenizer.unknown_id is not None:
                self.manifest.unknown_tokens += int(np.count_nonzero(ids == tokenizer.unknown_id))
        if not tokens.count:
            raise InputError("the input holds no text. Check that it is not empty.")
        tokens.finish()
        return tokens.digest.digest()

    def _extend_fingerprint(self, content: bytes) -> None:
        manifest = self.manifest
        manifest.fingerprint = hashlib.sha256(
            f"{manifest.kind} {manifest.fingerprint} ".encode() + content
        ).hexdigest()
