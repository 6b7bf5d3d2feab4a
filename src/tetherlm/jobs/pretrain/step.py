"""A step of next-token training. An n-gram model predicts a window's last token; any other, each of them."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tetherlm.corpus.windows import WindowBatch, Windows
from tetherlm.memory.plan import Plan
from tetherlm.ngram import NgramModel
from tetherlm.ngram import training as ngram
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.upload import upload
from tetherlm.report.formatting import steps
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.trainer.scoring import Totals
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.cross_entropy import cross_entropy_step, summed_cross_entropy
from tetherlm.training.job import EvalResult, Row, StepResult
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 64


@dataclass
class PretrainJob:
    """`held_out` is a fixed sample of windows. With `adds_starts`, some windows are made to begin a text."""

    trainer: Trainer
    schedule: Schedule
    eval_steps: int | None
    windows: Windows
    held_out: Tensor
    batch_size: int
    seed: int
    adds_starts: bool

    def step(self, done: int, state: Row) -> StepResult:
        steps_per_epoch = math.ceil(len(self.windows) / self.batch_size)
        epoch, place = divmod(done, steps_per_epoch)
        windows = joined(self.windows.batches(self.batch_size, self.seed, epoch)[place])
        if self.adds_starts:
            ngram.shorten_some(windows, self.trainer.model.config.eos_token_id, done)
        if self._is_ngram:
            self.trainer.accumulate(partial(self._ngram_passes, windows))
            metrics = self.trainer.optim_step(self.schedule.rate(done))
        else:
            metrics = cross_entropy_step(self.trainer, _episodes(windows), self.schedule.rate(done))
        return StepResult({"epoch": (done + 1) / steps_per_epoch, **metrics}, [], {})

    @torch.no_grad()
    def evaluate(self, done: int) -> EvalResult:
        loss, trainer, windows = None, self.trainer, self.held_out
        if len(windows) and self._is_ngram:
            passes = partial(trainer.planner.within, "update", partial(self._ngram_passes, windows))
            loss = sum(totals.loss for totals in trainer.world.gather(passes))
        elif len(windows):
            loss = summed_cross_entropy(trainer, _episodes(windows)) / windows[:, 1:].numel()
        with trainer.sampling():
            text = trainer.world.gather(lambda: "" if trainer.world.rank else self._sample_text(done))[0]
        log.info("After %s: %s%r", steps(done), "" if loss is None else f"held-out loss {loss:.3f}; ", text)
        return EvalResult(
            {"held_out_loss": loss}, {"held_out_loss": loss}, [{"step": done, "completion": text}]
        )

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"

    @property
    def _is_ngram(self) -> bool:
        return isinstance(self.trainer.model.stock, NgramModel)

    def _ngram_passes(self, windows: Tensor, plan: Plan) -> Totals:
        """Thousands of windows a step stay one tensor, since making episodes of them would take longer."""
        model, losses = self.trainer.model, []
        own = self.trainer.world.share(windows)  # type: ignore[type-var]
        for batch in own.split(plan.micro_batch_tokens) if len(own) else ():
            logprobs = model.run(partial(ngram.label_logps, model.stock, upload(batch, model.device)))
            loss = -logprobs.sum() / len(windows)
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        return Totals(sum(loss.item() for loss in losses), len(own))

    def _sample_text(self, done: int) -> str:
        """A continuation of the corpus's first token, or for an n-gram model of nothing."""
        ends = self.trainer.chat.end_ids
        prompt = ends[:1] if self._is_ngram else tuple(joined(next(self.windows.in_order(1)))[0, :1].tolist())
        params = SamplingParams(
            _SAMPLE_TOKENS if self._is_ngram else min(_SAMPLE_TOKENS, self.windows.context), ends
        )
        [generation] = self.trainer.complete([prompt], [sample_key(self.seed, "text", done)], 1, params)
        return self.trainer.tokenizer.decode([*prompt, *generation.ids], skip_special_tokens=True)


def joined(batch: WindowBatch) -> Tensor:
    """`(B, context + 1)`."""
    return torch.from_numpy(np.column_stack(batch))


def _episodes(windows: Tensor) -> list[Episode]:
    return [Episode(ids[:1], ids[1:]) for ids in windows.tolist()]
