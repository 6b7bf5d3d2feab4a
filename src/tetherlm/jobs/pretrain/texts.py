"""The corpus that `pretrain` reads: a store, or files spooled into one, with the tokenizer that fits."""

import logging

from transformers import PreTrainedTokenizerBase

from tetherlm.corpus.corpus import Corpus, is_store, open_corpus
from tetherlm.corpus.documents import parse_terminator
from tetherlm.corpus.ingest import spool_text
from tetherlm.errors import InputError
from tetherlm.jobs.migrations import has_old_rows
from tetherlm.jobs.pretrain.new_model import NewModel, tokenizer_of
from tetherlm.models.io.source import ModelSource
from tetherlm.settings import PretrainSettings
from tetherlm.training.run import Run

log = logging.getLogger(__name__)


def open_text(settings: PretrainSettings, source: ModelSource | NewModel, run: Run) -> Corpus:
    if source.tokenizer and settings.tokenizer:
        raise InputError(f"{source.name} has its own tokenizer. Drop --tokenizer, which is for a new model.")
    if not isinstance(settings.corpus, Corpus) and not is_store(settings.corpus):
        spooled = spool_text(
            settings.corpus,
            tokenizer=source.tokenizer or settings.tokenizer,
            terminator=settings.terminator,
            vocab_size=settings.vocab_size,
            encoding=settings.encoding,
            on_progress=lambda done, total: run.progress("Reading", done, total),
            reads_raw=has_old_rows(run),
        )
        return run.stack.enter_context(spooled)
    corpus = settings.corpus
    if not isinstance(corpus, Corpus):
        corpus = run.stack.enter_context(open_corpus(corpus))
    if corpus.kind == "records":
        raise InputError(
            f"{corpus.name} holds prompt records, not text. Ingest text, with --tokenizer. "
            "To learn chats or answers, use `tetherlm sft`."
        )
    if source.tokenizer and not _made_with(corpus, source.tokenizer):
        raise InputError(
            f"{corpus.name} was made with another tokenizer than the model's. Pass the text itself, or "
            f"ingest it again with --tokenizer {source.name}."
        )
    if "vocab_size" in settings.model_fields_set:
        log.warning(
            "--vocab-size %s has no effect: %s has its vocabulary already.", settings.vocab_size, corpus.name
        )
    if settings.tokenizer and not corpus.has_tokenizer(settings.tokenizer):
        raise InputError(f"{corpus.name} was made with another tokenizer. Drop --tokenizer, or ingest again.")
    if parse_terminator(settings.terminator) not in (None, corpus.terminator):
        raise InputError(
            f"{corpus.name} was made with another terminator. Drop --terminator, or ingest again."
        )
    return corpus


def _made_with(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> bool:
    if corpus.kind == "model":
        return corpus.has_tokenizer(tokenizer)
    return tokenizer_of(corpus).get_vocab() == tokenizer.get_vocab()
