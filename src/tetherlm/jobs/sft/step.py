"""A step of supervised tuning."""

import logging
from dataclasses import dataclass

from tetherlm.jobs.supervised.setup import ExampleData
from tetherlm.report.formatting import steps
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
    data: ExampleData

    def step(self, done: int, state: Row) -> StepResult:
        episodes = [episode for (reply,) in self.data.batch(done) for episode in reply]
        metrics = cross_entropy_step(self.trainer, episodes, self.schedule.rate(done))
        tokens = sum(episode.sampled_count for episode in episodes)
        epoch = self.data.batches.epoch_after(done)
        return StepResult({"epoch": epoch, **metrics, "trained_tokens": tokens}, [], {})

    def evaluate(self, done: int) -> EvalResult:
        held_out, total, tokens = self.data.held_out, 0.0, 0
        assert held_out
        for batch in held_out.in_batches(self.data.batches.size):
            episodes = [episode for (reply,) in batch for episode in reply]
            total += summed_cross_entropy(self.trainer, episodes)
            tokens += sum(episode.sampled_count for episode in episodes)
        log.info("Held-out loss after %s: %.3f.", steps(done), total / tokens)
        loss = {"held_out_loss": total / tokens}
        return EvalResult(loss | held_out.identity, loss, [])

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"
