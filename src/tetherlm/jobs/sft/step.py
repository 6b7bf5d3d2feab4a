"""A step of supervised tuning."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from tetherlm.chat.sft_encoder import SftEncoder
from tetherlm.ops.episode import Episode
from tetherlm.prompts.prompt_set import Prompt, PromptSet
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
    encoder: SftEncoder
    examples: PromptSet
    held_out: PromptSet | None
    batch_size: int
    seed: int

    def step(self, done: int, state: Row) -> StepResult:
        steps_per_epoch = math.ceil(len(self.examples) / self.batch_size)
        epoch, place = divmod(done, steps_per_epoch)
        batch = self.examples.batch(
            self.batch_size, seed=self.seed, epoch=epoch, start=place * self.batch_size
        )
        episodes = self._episodes(batch)
        metrics = cross_entropy_step(self.trainer, episodes, self.schedule.rate(done))
        tokens = sum(episode.sampled_count for episode in episodes)
        return StepResult(
            {"epoch": (done + 1) / steps_per_epoch, **metrics, "trained_tokens": tokens}, [], {}
        )

    def evaluate(self, done: int) -> EvalResult:
        assert self.held_out
        examples, total, tokens = iter(self.held_out), 0.0, 0
        while episodes := self._episodes(islice(examples, self.batch_size)):
            total += summed_cross_entropy(self.trainer, episodes)
            tokens += sum(episode.sampled_count for episode in episodes)
        log.info("Held-out loss after %d steps: %.3f.", done, total / tokens)
        loss = {"held_out_loss": total / tokens}
        data = {"prompts": len(self.held_out), "prompts_fingerprint": self.held_out.fingerprint}
        return EvalResult(loss | data, loss, [])

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"

    def _episodes(self, examples: Iterable[Prompt]) -> list[Episode]:
        return [episode for example in examples for episode in self.encoder.episodes(example) or ()]
