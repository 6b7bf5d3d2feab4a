"""A step of direct preference optimization. A pair is one group, so its prompt is computed once."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from tetherlm.jobs.supervised.examples import Replies
from tetherlm.jobs.supervised.setup import ExampleData
from tetherlm.ops.preference import PairScores, pair_scores
from tetherlm.report.formatting import steps
from tetherlm.settings import DpoSettings
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.job import EvalResult, Row, StepResult
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass
class DpoJob:
    trainer: Trainer
    schedule: Schedule
    eval_steps: int | None
    data: ExampleData
    settings: DpoSettings

    def step(self, done: int, state: Row) -> StepResult:
        trainer, pairs = self.trainer, self.data.batch(done)
        own = trainer.world.share(pairs)
        groups = [chosen + rejected for chosen, rejected in own]
        reference = trainer.logprobs(groups, reference=True)
        scores: dict[int, PairScores] = {}

        def loss(index: int, logprobs: list[Tensor]) -> Tensor:
            found = self._score(own[index], logprobs, reference[index])
            scores[index] = PairScores(*map(Tensor.detach, found))
            return found.loss / len(pairs)

        trainer.forward_backward(groups, loss)
        means = _named(self._summed([scores[index] for index in range(len(own))]) / len(pairs))
        metrics = means | trainer.optim_step(self.schedule.rate(done))
        return StepResult({"epoch": self.data.batches.epoch_after(done), **metrics}, [], {})

    def evaluate(self, done: int) -> EvalResult:
        trainer, held_out = self.trainer, self.data.held_out
        assert held_out
        totals = torch.zeros(len(PairScores._fields), dtype=torch.float64)
        for pairs in held_out.in_batches(self.settings.batch_size):
            own = trainer.world.share(pairs)
            groups = [chosen + rejected for chosen, rejected in own]
            both = trainer.logprobs(groups), trainer.logprobs(groups, reference=True)
            totals += self._summed(list(map(self._score, own, *both)))
        means = {f"held_out_{name}": mean for name, mean in _named(totals / len(held_out.rows)).items()}
        log.info("Held-out pairs after %s: %s.", steps(done), _brief(means, "held_out_"))
        return EvalResult(means | held_out.identity, means, [])

    def summary(self, metrics: Row) -> str:
        return _brief(metrics)

    def _score(self, pair: Replies, logprobs: list[Tensor], ref_logprobs: list[Tensor]) -> PairScores:
        log_ratios = torch.cat(logprobs) - torch.cat(ref_logprobs)
        chosen, rejected = log_ratios.split([sum(one.sampled_count for one in side) for side in pair])
        return pair_scores(chosen, rejected, self.settings.beta, self.settings.loss_type)

    def _summed(self, scores: list[PairScores]) -> Tensor:
        """Over the pairs of all processes."""
        own = torch.stack([torch.stack(one) for one in scores]).tolist() if scores else []
        rows = [row for share in self.trainer.world.gather(lambda: own) for row in share]
        return torch.tensor(rows, dtype=torch.float64).sum(0)


def _named(means: Tensor) -> Row:
    return dict(zip(PairScores._fields, means.tolist(), strict=True))


def _brief(metrics: Row, prefix: str = "") -> str:
    loss, accuracy, margin = (metrics[prefix + name] for name in ("loss", "accuracy", "margin"))
    return f"loss {loss:.3f}  accuracy {accuracy:.0%}  margin {margin:.3f}"
