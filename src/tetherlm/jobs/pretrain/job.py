"""A step of next-token training. An n-gram model predicts a window's last token; any other, each of them."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tetherlm.corpus.windows import WindowBatch, Windows
from tetherlm.memory.plan import Plan
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ngram import NgramModel
from tetherlm.ngram import training as ngram
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
from tetherlm.rollout.engine import Engines
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity
from tetherlm.training.job import Evaluated, Row, Step
from tetherlm.training.learner import CrossEntropy, Learner, Share

log = logging.getLogger(__name__)

_SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class PretrainJob:
    """`whole` is the model that samples, and `held_out` a fixed sample of windows.

    With `adds_starts`, some windows are made to begin a text.
    """

    learner: Learner
    whole: LanguageModel
    tokenizer: PreTrainedTokenizerBase
    end_ids: tuple[int, ...]
    windows: Windows
    held_out: Tensor
    batch_size: int
    seed: int
    eval_steps: int
    adds_starts: bool

    def step(self, done: int, state: Row) -> Step:
        steps_an_epoch = math.ceil(len(self.windows) / self.batch_size)
        epoch, place = divmod(done, steps_an_epoch)
        windows = joined(self.windows.batches(self.batch_size, self.seed, epoch)[place])
        if self.adds_starts:
            ngram.shorten_some(windows, self.learner.model.config.eos_token_id, done)
        if self._is_ngram:
            update = self.learner.step_with(partial(self._ngram_share, windows))
        else:
            groups = [[index] for index in range(len(windows))]
            update = self.learner.step(_episodes(windows), groups, CrossEntropy(windows[:, 1:].numel()))
        return Step({"epoch": (done + 1) / steps_an_epoch, **update.metrics}, [], {})

    def evaluate(self, done: int) -> Evaluated:
        loss, world, windows = None, self.learner.world, self.held_out
        if len(windows) and self._is_ngram:
            loss = self.learner.measure_with(partial(self._ngram_share, windows))
        elif len(windows):
            loss = self.learner.measure(_episodes(windows), CrossEntropy(windows[:, 1:].numel()))
        with self.learner.sampling():
            text = world.gather(lambda: "" if world.rank else self._sample_text(done))[0]
        log.info("After %d steps: %s%r", done, "" if loss is None else f"held-out loss {loss:.3f}; ", text)
        return Evaluated(
            {"held_out_loss": loss}, {"held_out_loss": loss}, [{"step": done, "completion": text}]
        )

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"

    @property
    def _is_ngram(self) -> bool:
        return isinstance(self.learner.model.stock, NgramModel)

    def _ngram_share(self, windows: Tensor, plan: Plan) -> Share[None]:
        """Thousands of windows a step stay one tensor, since making episodes of them would take longer."""
        model, total = self.learner.model, 0.0
        own = self.learner.world.share(windows)  # type: ignore[type-var]
        for batch in own.split(plan.micro_batch_tokens) if len(own) else ():
            loss = -model.run(partial(ngram.label_logps, model.stock, batch.to(model.device))).sum() / len(
                windows
            )
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return Share(total, len(own), None)

    def _sample_text(self, done: int) -> str:
        """A continuation of the corpus's first token, or for an n-gram model of nothing."""
        model, ends = self.whole, self.end_ids
        prompt = ends[:1] if self._is_ngram else joined(next(self.windows.in_order(1)))[0, :1].tolist()
        sampling = SamplingParams(
            _SAMPLE_TOKENS if self._is_ngram else min(_SAMPLE_TOKENS, self.windows.context), ends
        )

        def sample(_: Plan) -> list[int]:
            engine = Engines(model).new(sampling, Capacity(1, 1, 1, 1, 1))
            return engine.complete([(prompt, sample_key(self.seed, "text", done))])[0].ids

        return self.tokenizer.decode(
            [*prompt, *self.learner.planner.within("rollout", sample)], skip_special_tokens=True
        )


def joined(batch: WindowBatch) -> Tensor:
    """`(B, context + 1)`."""
    return torch.from_numpy(np.column_stack(batch))


def _episodes(windows: Tensor) -> list[Episode]:
    return [Episode.of(ids[:1], ids[1:]) for ids in windows.tolist()]
