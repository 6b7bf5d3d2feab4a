"""From `pretrain`'s settings to a job that is ready for its first step, or to a dry run."""

import logging
import math

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tetherlm.corpus.corpus import Corpus
from tetherlm.corpus.views import held_out_count
from tetherlm.corpus.windows import Windows
from tetherlm.errors import InputError
from tetherlm.jobs.pretrain.defaults import Sizes, resolve
from tetherlm.jobs.pretrain.new_model import NewModel
from tetherlm.jobs.pretrain.step import PretrainJob, joined
from tetherlm.jobs.pretrain.texts import open_text
from tetherlm.memory.plan import GIVEN_TOKEN_BYTES, Workload
from tetherlm.ngram import NgramConfig
from tetherlm.ngram import training as ngram
from tetherlm.progress import Callback, Progress
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import ChatOptions, PretrainSettings
from tetherlm.trainer.loading import ModelSpec
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.loop import train
from tetherlm.training.run import dry_run, open_run
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)

# Held-out loss is measured on a fixed sample of at most this many tokens, logits, and ids in n-gram windows.
_HELD_OUT_TOKENS = {"ngram": 200_000, "other": 16_384}
_HELD_OUT_LOGITS = 2**31
_HELD_OUT_IDS = 2**22
# An id in an array, and in the copies that a step makes.
_ID_BYTES = 32
# An n-gram model holds this many logits at most, so that it trains in under 1 GiB with any vocabulary.
_NGRAM_LOGITS = 2**22


def pretrain(
    given: PretrainSettings,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    model = NewModel.named_by(given, tokenizer) or model_source(given, tokenizer)
    with open_run("pretrain", given, None if isinstance(model, NewModel) else model, progress) as run:
        corpus = open_text(given, model, run)
        settings = resolve(given, model, corpus)
        run.require_settings(settings, model=model.name)
        if share := corpus.describe()["unknown_share"]:
            level = logging.WARNING if share > 0.05 else logging.INFO
            log.log(level, "%.1f%% of the corpus's tokens are outside the vocabulary.", 100 * share)
        run.require_same(corpus_fingerprint=corpus.fingerprint)
        sizes = Sizes.of(settings)
        source = model.source(corpus, settings) if isinstance(model, NewModel) else model
        is_ngram = isinstance(source.config, NgramConfig)
        windows, held_out = _split(corpus, sizes, settings.held_out, is_ngram)
        schedule = Schedule.of(settings, sizes.epochs, math.ceil(len(windows) / sizes.batch_size))

        workload = _workload(sizes, len(windows), run.world.size, is_ngram, source.vocab_size)
        chat = source.chat_format(ChatOptions(chat="off"))
        trainer = run.open_trainer(ModelSpec(source, chat, run.world, workload, sizes.context))
        if settings.dry_run:
            first = source.tokenizer.decode(joined(next(windows.in_order(1)))[0].tolist())
            data = {"Tokens": f"{len(corpus):,}, in {len(windows):,} training windows"}
            return dry_run(trainer, schedule.total_steps, data, {"The first window": first})
        job = PretrainJob(
            trainer,
            schedule,
            eval_steps=settings.eval_steps or max(100, math.ceil(schedule.total_steps / 10)),
            windows=windows,
            held_out=_sample_of(held_out, is_ngram, source.vocab_size),
            batch_size=sizes.batch_size,
            seed=settings.seed,
            # A corpus of short documents has enough starts of its own.
            adds_starts=is_ngram and corpus.documents * ngram.SHORTEN_EVERY < len(corpus),
        )
        return train(run, job, callback)


def _split(corpus: Corpus, sizes: Sizes, share: float, is_ngram: bool) -> tuple[Windows, Windows]:
    """The windows to train on, and those held out."""
    windows, held_out = corpus.windows(sizes.context, sizes.stride).split(share)
    held_tokens = held_out_count(len(corpus), share)
    if not is_ngram and 1 < held_tokens <= sizes.context:
        held_out = corpus.windows(held_tokens - 1).split(share)[1]
    if not len(windows) or (share and not len(held_out)):
        raise InputError(
            f"The corpus has {len(corpus):,} tokens, too few for a context of {sizes.context:,} with "
            f"{share:.0%} held out. Add text, or lower --context or --held-out."
        )
    return windows, held_out


def _sample_of(held_out: Windows, is_ngram: bool, vocab_size: int) -> Tensor:
    tokens = min(_HELD_OUT_TOKENS["ngram" if is_ngram else "other"], _HELD_OUT_LOGITS // vocab_size)
    count = min(tokens, _HELD_OUT_IDS // held_out.context) if is_ngram else tokens // held_out.context
    return joined(held_out.sample(min(len(held_out), max(1, count))))


def _workload(sizes: Sizes, windows: int, processes: int, is_ngram: bool, vocab_size: int) -> Workload:
    batch = min(sizes.batch_size, windows)
    own, ids = math.ceil(sizes.batch_size / processes), batch * (sizes.context + 1)
    if not is_ngram:
        return Workload(own, 1, 1, sizes.context, samples=False, data_bytes=ids * GIVEN_TOKEN_BYTES)
    return Workload(
        min(own, max(1, _NGRAM_LOGITS // vocab_size)), 1, 1, 1, samples=False, data_bytes=ids * _ID_BYTES
    )
