"""From `pretrain`'s settings to a job that is ready for its first step, or to a dry run."""

import logging
import math

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tetherlm.corpus.corpus import Corpus
from tetherlm.corpus.views import held_out_count
from tetherlm.corpus.windows import Windows
from tetherlm.errors import InputError
from tetherlm.jobs.opening import open_for_training
from tetherlm.jobs.pretrain.defaults import Sizes, resolve
from tetherlm.jobs.pretrain.job import PretrainJob, joined
from tetherlm.jobs.pretrain.texts import open_text, tokenizer_of
from tetherlm.jobs.training import checked_settings, make_learner, opened_run, plan_memory, train
from tetherlm.memory.plan import Workload
from tetherlm.models.source import ModelSource
from tetherlm.ngram import NgramConfig, NgramModel
from tetherlm.ngram import training as ngram
from tetherlm.progress import Callback, Progress
from tetherlm.settings import PretrainSettings
from tetherlm.training.result import DryRun, RunResult

log = logging.getLogger(__name__)

# Held-out loss is measured on a fixed sample of at most this many tokens, and logits.
_HELD_OUT_TOKENS = {"ngram": 200_000, "other": 16_384}
_HELD_OUT_LOGITS = 2**31
# An n-gram model holds this many logits at most, so that it trains in under 1 GiB with any vocabulary.
_NGRAM_LOGITS = 2**22


def pretrain(
    given: PretrainSettings,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    is_new = isinstance(given.model, str) and given.model == "ngram"
    source = None if is_new else ModelSource(given.model, tokenizer, given.trust_remote_code)
    with opened_run("pretrain", given, progress) as run:
        corpus = open_text(given, source, run.stack, run.progress)
        settings = resolve(given, source, corpus)
        described = checked_settings(run, given, settings, model=source.name if source else "ngram")
        if share := corpus.describe()["unknown_share"]:
            level = logging.WARNING if share > 0.05 else logging.INFO
            log.log(level, "%.1f%% of the corpus's tokens are outside the vocabulary.", 100 * share)
        run.require_same(corpus_fingerprint=corpus.fingerprint)
        sizes = Sizes.of(settings)
        source = source or ModelSource(_new_ngram(corpus, settings, sizes), tokenizer_of(corpus))
        is_ngram = isinstance(source.config, NgramConfig)
        windows, held_out = _split(corpus, sizes, settings.held_out, is_ngram, source.vocab_size)
        steps = math.ceil(round(sizes.epochs * math.ceil(len(windows) / sizes.batch_size), 6))
        total_steps = settings.max_steps or max(1, steps)

        trainable = open_for_training(run, source, settings, sizes.context, "ngram" if is_new else None)
        at_once = math.ceil(sizes.batch_size / run.world.size)
        if is_ngram:
            at_once = min(at_once, max(1, _NGRAM_LOGITS // source.vocab_size))
        workload = Workload(at_once, 1, 1, 1 if is_ngram else sizes.context, samples=False)
        planner = plan_memory(run, trainable, workload, settings.memory)
        if settings.dry_run:
            return DryRun(
                {
                    "Tokens": f"{len(corpus):,}, in {len(windows):,} training windows",
                    "Steps": f"{total_steps:,}",
                    "Path": str(trainable.model.route),
                    "Memory": str(planner),
                    "The first window": source.tokenizer.decode(
                        joined(next(windows.in_order(1)))[0].tolist()
                    ),
                }
            )
        if earlier := run.earlier_result(total_steps):
            return earlier

        learner = make_learner(run, trainable, planner, settings, total_steps, ngram.WEIGHT_DECAY * is_ngram)
        eval_steps = settings.eval_steps or max(100, math.ceil(total_steps / 10))
        # A corpus of short documents has enough starts of its own.
        adds_starts = is_ngram and corpus.documents * ngram.SHORTEN_EVERY < len(corpus)
        job = PretrainJob(
            learner,
            source.tokenizer,
            source.end_ids(),
            windows,
            held_out,
            sizes.batch_size,
            settings.seed,
            eval_steps,
            adds_starts,
        )
        return train(run, job, source.files_to_save(), settings, described, callback)


def _split(
    corpus: Corpus, sizes: Sizes, share: float, is_ngram: bool, vocab_size: int
) -> tuple[Windows, Tensor]:
    """The windows to train on, and a fixed sample of those held out."""
    windows, held_out = corpus.windows(sizes.context, sizes.stride).split(share)
    held_tokens = held_out_count(len(corpus), share)
    if not is_ngram and 1 < held_tokens <= sizes.context:
        held_out = corpus.windows(held_tokens - 1).split(share)[1]
    if not len(windows) or (share and not len(held_out)):
        raise InputError(
            f"The corpus has {len(corpus):,} tokens, too few for a context of {sizes.context:,} with "
            f"{share:.0%} held out. Add text, or lower --context or --held-out."
        )
    tokens = min(_HELD_OUT_TOKENS["ngram" if is_ngram else "other"], _HELD_OUT_LOGITS // vocab_size)
    count = max(1, tokens // (1 if is_ngram else held_out.context))
    return windows, joined(held_out.sample(min(len(held_out), count)))


def _new_ngram(corpus: Corpus, settings: PretrainSettings, sizes: Sizes) -> NgramModel:
    assert corpus.end_id is not None and settings.width
    config = NgramConfig(
        len(corpus.vocabulary),
        sizes.context,
        hidden_size=settings.width,
        eos_token_id=corpus.end_id,
        unknown_id=corpus.unknown_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return NgramModel(config)
