"""A step of supervised tuning."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tetherlm.chat.sft_encoder import SftEncoder
from tetherlm.ops.episode import Episode
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.training.job import Evaluated, Row, Step
from tetherlm.training.learner import CrossEntropy, Learner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SftJob:
    learner: Learner
    lessons: SftEncoder
    examples: PromptSet
    held_out: PromptSet | None
    batch_size: int
    seed: int
    eval_steps: int | None

    def step(self, done: int, state: Row) -> Step:
        steps_an_epoch = math.ceil(len(self.examples) / self.batch_size)
        epoch, place = divmod(done, steps_an_epoch)
        batch = self.examples.batch(
            self.batch_size, seed=self.seed, epoch=epoch, start=place * self.batch_size
        )
        episodes = self._episodes(batch)
        tokens = sum(episode.sampled_count for episode in episodes)
        update = self.learner.step(
            episodes, [[index] for index in range(len(episodes))], CrossEntropy(tokens)
        )
        return Step(
            {"epoch": (done + 1) / steps_an_epoch, **update.metrics, "trained_tokens": tokens}, [], {}
        )

    def evaluate(self, done: int) -> Evaluated:
        assert self.held_out
        examples, total, tokens = iter(self.held_out), 0.0, 0
        while episodes := self._episodes(list(islice(examples, self.batch_size))):
            total += self.learner.measure(episodes, CrossEntropy(1))
            tokens += sum(episode.sampled_count for episode in episodes)
        log.info("Held-out loss after %d steps: %.3f.", done, total / tokens)
        loss = {"held_out_loss": total / tokens}
        return Evaluated(
            loss | {"prompts": len(self.held_out), "prompts_fingerprint": self.held_out.fingerprint}, loss, []
        )

    def summary(self, metrics: Row) -> str:
        return f"loss {metrics['loss']:.3f}  epoch {metrics['epoch']:.1f}"

    def _episodes(self, examples: Sequence[Prompt]) -> list[Episode]:
        return [episode for example in examples for episode in self.lessons.episodes(example) or ()]
