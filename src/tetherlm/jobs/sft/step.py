"""A step of supervised tuning."""

import logging
import math
from dataclasses import dataclass
from itertools import islice

from tetherlm.jobs.sft.examples import Examples
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.cross_entropy import cross_entropy_step, summed_cross_entropy
from tetherlm.training.job import EvalResult, Row, StepResult
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass
class SftJob:
    trainer: Trainer
    schedule: Schedule
    eval_steps: int | None
    examples: Examples
    held_out: Examples | None
    batch_size: int
    seed: int

    def step(self, done: int, state: Row) -> StepResult:
        steps_per_epoch = math.ceil(len(self.examples.rows) / self.batch_size)
        epoch, place = divmod(done, steps_per_epoch)
        batch = self.examples.rows.batch(
            self.batch_size, seed=self.seed, epoch=epoch, start=place * self.batch_size
        )
        episodes = self.examples.episodes.read(batch)
        metrics = cross_entropy_step(self.trainer, episodes, self.schedule.rate(done))
        tokens = sum(episode.sampled_count for episode in episodes)
        return StepResult(
            {"epoch": (done + 1) / steps_per_epoch, **metrics, "trained_tokens": tokens}, [], {}
        )

    def evaluate(self, done: int) -> EvalResult:
        assert self.held_out
        examples, total, tokens = iter(self.held_out.rows), 0.0, 0
        while episodes := self.held_out.episodes.read(islice(examples, self.batch_size)):
            total += summed_cross_entropy(self.trainer, episodes)
            tokens += sum(episode.sampled_count for episode in episodes)
        log.info("Held-out loss after %d steps: %.3f.", done, total / tokens)
        loss = {"held_out_loss": total / tokens}
        data = {"prompts": len(self.held_out.rows), "prompts_fingerprint": self.held_out.rows.fingerprint}
        return EvalResult(loss | data, loss, [])

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"
