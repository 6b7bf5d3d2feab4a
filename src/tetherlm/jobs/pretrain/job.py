"""Next-token training, of a new n-gram model or of any model that `grpo` takes."""

import logging
import math
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tetherlm.corpus.corpus import Corpus
from tetherlm.corpus.views import held_out_count
from tetherlm.corpus.windows import WindowBatch, Windows
from tetherlm.errors import InputError
from tetherlm.jobs.pretrain.defaults import resolve
from tetherlm.jobs.pretrain.texts import open_text, tokenizer_of
from tetherlm.memory.costs import Demand
from tetherlm.memory.planner import Plan
from tetherlm.models.check import choose_route
from tetherlm.models.loading import Trainable, load_for_training
from tetherlm.models.packing import Group
from tetherlm.models.source import ModelSource
from tetherlm.ngram import NgramConfig, NgramModel
from tetherlm.ngram import training as ngram
from tetherlm.ops.sampling import sample_key
from tetherlm.progress import Callback, Progress
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.request import Request, Sampling
from tetherlm.settings import PretrainSettings
from tetherlm.training.job import Evaluated, Row, Step
from tetherlm.training.loop import Loop
from tetherlm.training.optimizer import Optimizer
from tetherlm.training.result import DryRun, RunResult
from tetherlm.training.run import Run, open_run

log = logging.getLogger(__name__)

# Held-out loss is measured on a fixed sample of at most this many tokens, and logits.
_HELD_OUT_TOKENS = {"ngram": 200_000, "other": 16_384}
_HELD_OUT_LOGITS = 2**31
_SAMPLE_TOKENS = 64
# An n-gram model holds this many logits at most, so that it trains in under 1 GiB with any vocabulary.
_NGRAM_LOGITS = 2**22


def pretrain(
    settings: PretrainSettings, tokenizer: Any, callback: Callback | None, progress: Progress
) -> RunResult | DryRun:
    is_new = isinstance(settings.model, str) and settings.model == "ngram"
    source = None if is_new else ModelSource(settings.model, tokenizer, settings.trust_remote_code)
    with open_run("pretrain", settings, progress) as run:
        corpus = open_text(run, source)
        settings = resolve(settings, source, corpus)
        run.settle(settings, model=source.name if source else "ngram")
        if share := corpus.describe()["unknown_share"]:
            level = logging.WARNING if share > 0.05 else logging.INFO
            log.log(level, "%.1f%% of the corpus's tokens are outside the vocabulary.", 100 * share)
        run.require_same(corpus_fingerprint=corpus.fingerprint)
        run.progress("Loading the model")
        source = source or ModelSource(_new_ngram(corpus, settings), tokenizer_of(corpus))
        trainable = load_for_training(source, settings, run.world.device)
        run.stack.enter_context(trainable.model)
        run.require_same(model_fingerprint="ngram" if is_new else trainable.fingerprint)
        job = PretrainJob(run, trainable, source.tokenizer, corpus)
        if settings.dry_run:
            return job.dry_run()
        return run.earlier_result(job.total_steps) or Loop(run, job.ready_to_train(), callback).train()


class PretrainJob:
    """An n-gram model predicts a window's last token; any other predicts each of them."""

    def __init__(self, run: Run, trainable: Trainable, tokenizer: Any, corpus: Corpus) -> None:
        self._run, self._world, self._trainable, self._corpus = run, run.world, trainable, corpus
        self.model, self.tokenizer = trainable.model, tokenizer
        self._settings = settings = run.settings
        self._is_ngram = isinstance(self.model.stock, NgramModel)
        self._windows, self._held_out = self._split(corpus)
        self._steps_an_epoch = math.ceil(len(self._windows) / settings.batch_size)
        steps = math.ceil(round(settings.num_train_epochs * self._steps_an_epoch, 6))
        self.total_steps = settings.max_steps or max(1, steps)
        self.eval_steps: int | None = settings.eval_steps or max(100, math.ceil(self.total_steps / 10))

        choose_route(self.model, settings.context)
        at_once = math.ceil(settings.batch_size / run.world.size)
        if self._is_ngram:
            at_once = min(at_once, max(1, _NGRAM_LOGITS // self.model.config.vocab_size))
        demand = Demand(at_once, 1, 1, self._predictions(settings.context), samples=False)
        self.memory = run.plan_memory(trainable, demand)

    def ready_to_train(self) -> "PretrainJob":
        decay = ngram.WEIGHT_DECAY if self._is_ngram else 0.0
        optimizer = Optimizer(self._trainable, self._world, self._settings.max_grad_norm, decay)
        self.optimizer = self._run.stack.enter_context(closing(optimizer))
        self._engine = Engine(self.model, 1)
        return self

    def gradient(self, done: int, carry: Row) -> Step:
        loss = sum(self._world.gather(lambda: self.memory.within("update", partial(self._backward, done))))
        return Step({"epoch": (done + 1) / self._steps_an_epoch, "loss": loss}, [], {})

    def evaluate(self, done: int) -> Evaluated:
        loss = None
        if len(self._held_out):
            with torch.no_grad():
                work = partial(self._loss, self._held_out)
                loss = sum(self._world.gather(lambda: self.memory.within("update", work)))
        text = self._world.gather(lambda: "" if self._world.rank else self._sample_text(done))[0]
        log.info("After %d steps: %s%r", done, "" if loss is None else f"held-out loss {loss:.3f}; ", text)
        return Evaluated(
            {"held_out_loss": loss}, {"held_out_loss": loss}, [{"step": done, "completion": text}]
        )

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"

    def dry_run(self) -> DryRun:
        first = _joined(next(self._windows.in_order(1)))[0].tolist()
        return DryRun(
            {
                "Tokens": f"{len(self._corpus):,}, in {len(self._windows):,} training windows",
                "Steps": f"{self.total_steps:,}",
                "Path": str(self.model.route),
                "Memory": str(self.memory),
                "The first window": self.tokenizer.decode(first),
            }
        )

    def _split(self, corpus: Corpus) -> tuple[Windows, Tensor]:
        """The windows to train on, and a fixed sample of those held out."""
        context, share = self._settings.context, self._settings.held_out
        windows, held_out = corpus.windows(context, self._settings.stride).split(share)
        held_tokens = held_out_count(len(corpus), share)
        if not self._is_ngram and 1 < held_tokens <= context:
            held_out = corpus.windows(held_tokens - 1).split(share)[1]
        if not len(windows) or (share and not len(held_out)):
            raise InputError(
                f"The corpus has {len(corpus):,} tokens, too few for a context of {context:,} with "
                f"{share:.0%} held out. Add text, or lower --context or --held-out."
            )
        most = _HELD_OUT_TOKENS["ngram" if self._is_ngram else "other"]
        tokens = min(most, _HELD_OUT_LOGITS // self.model.config.vocab_size)
        count = max(1, tokens // self._predictions(held_out.context))
        return windows, _joined(held_out.sample(min(len(held_out), count)))

    def _predictions(self, context: int) -> int:
        return 1 if self._is_ngram else context

    def _backward(self, done: int, plan: Plan) -> float:
        epoch, place = divmod(done, self._steps_an_epoch)
        windows = _joined(self._windows.batches(self._settings.batch_size, self._settings.seed, epoch)[place])
        # A corpus of short documents has enough starts of its own.
        if self._is_ngram and self._corpus.documents * ngram.SHORTEN_EVERY < len(self._corpus):
            ngram.shorten_some(windows, self.model.config.eos_token_id, done)
        self.optimizer.zero_gradient()
        return self._loss(windows, plan)

    def _loss(self, windows: Tensor, plan: Plan) -> float:
        """This process's part of the mean loss of `windows`. With gradients on, it also adds its gradient."""
        each, total = self._predictions(windows.shape[1] - 1), 0.0
        self.model.route.checkpointing = each > plan.checkpoint_above
        own = self._world.share(windows)  # type: ignore[type-var]
        for batch in own.split(max(1, plan.micro_batch_tokens // each)) if len(own) else ():
            loss = -self._logps(batch, plan.head_tile).sum() / (len(windows) * each)
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return total

    def _logps(self, windows: Tensor, tile: int) -> Tensor:
        if self._is_ngram:
            return ngram.label_logps(self.model.stock, windows.to(self.model.device))
        return self.model.score([Group(ids[:1], [ids[1:]]) for ids in windows.tolist()], 1.0, tile)[0]

    def _sample_text(self, done: int) -> str:
        """A continuation of the corpus's first token, or for an n-gram model of nothing."""
        ends = self.model.end_ids(self.tokenizer)
        prompt = ends[:1] if self._is_ngram else _joined(next(self._windows.in_order(1)))[0, :1].tolist()
        length = _SAMPLE_TOKENS if self._is_ngram else min(_SAMPLE_TOKENS, self._settings.context)
        request = Request(prompt, [sample_key(self._settings.seed, "text", done)])
        completion = self._engine.sample([request], Sampling(length, tuple(ends)), 1, 1)[0][0]
        return self.tokenizer.decode(prompt + completion.ids, skip_special_tokens=True)


def _joined(batch: WindowBatch) -> Tensor:
    """`(B, context + 1)`."""
    return torch.from_numpy(np.column_stack(batch))


def _new_ngram(corpus: Corpus, settings: Any) -> NgramModel:
    assert corpus.end_id is not None
    config = NgramConfig(
        len(corpus.vocabulary),
        settings.context,
        hidden_size=settings.width,
        eos_token_id=corpus.end_id,
        unknown_id=corpus.unknown_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return NgramModel(config)
