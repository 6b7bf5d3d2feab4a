"""A step of distillation: the student samples, and lowers its exact KL to the teacher at each position."""

import logging
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions, RolloutResult
from tetherlm.episodes.trajectory import Group, mean_of, trajectories_of
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.on_policy.logs import completion_metrics, logged_samples, sample_row, time_metrics
from tetherlm.jobs.on_policy.warnings import MetricWarnings
from tetherlm.prompts.batches import Batches
from tetherlm.report.formatting import number, steps
from tetherlm.settings import DistillSettings
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.job import EvalResult, Row, StepResult
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)

_OF_REWARDS = ("reward", "rewards", "interval", "unscored_share", "greedy", "pass_at_k", "reward_seconds")


@dataclass
class DistillJob:
    trainer: Trainer
    schedule: Schedule
    eval_steps: int | None
    settings: DistillSettings
    batches: Batches
    runner: EpisodeRunner
    evaluation: Evaluation | None
    warnings: MetricWarnings

    def step(self, done: int, state: Row) -> StepResult:
        trainer, world, started = self.trainer, self.trainer.world, time.perf_counter()
        prompts = world.share(world.own(partial(self.batches.batch, done)))
        with trainer.sampling():
            shares = world.gather(partial(self.runner.run, prompts, self._options(done, done)))
        result, updating = RolloutResult.join(shares, max), time.perf_counter()
        kls = self._backward(result.groups)
        metrics = {
            "epoch": self.batches.epoch_after(done),
            "kl": mean_of(kls),
            **completion_metrics(result.groups),
            **trainer.optim_step(self.schedule.rate(done)),
            "update_seconds": time.perf_counter() - updating,
            **_without_rewards(time_metrics(result)),
        }
        self.warnings.observe(metrics, done + 1 == self.schedule.total_steps)
        self.warnings.observe_waiting(result.waited, time.perf_counter() - started, self.runner)
        kl_of = dict(zip(map(id, trajectories_of(result.groups)), kls, strict=True))
        samples = [
            sample_row(done + 1, group, trajectory) | {"kl": kl_of[id(trajectory)]}
            for group, trajectory in logged_samples(result.groups, self.settings.log_samples)
        ]
        return StepResult(metrics, samples, {})

    def _backward(self, groups: list[Group]) -> list[float]:
        """Finds the gradient of the KL per sampled token. Returns each trajectory's summed KL."""
        trainer, tokens = self.trainer, sum(one.sampled_count for one in trajectories_of(groups))
        own = trajectories_of(trainer.world.share(groups))
        sums = torch.zeros(len(own), device=trainer.world.device)

        def loss(index: int, kls: list[Tensor]) -> Tensor:
            total = torch.cat(kls).sum()
            sums[index] = total.detach()
            return total / tokens

        episodes = [trajectory.scored_episodes for trajectory in own]
        trainer.forward_backward(episodes, loss, temperature=self.settings.temperature, exact_kl=True)
        return [kl for share in trainer.world.gather(sums.tolist) for kl in share]

    def evaluate(self, done: int) -> EvalResult:
        assert self.evaluation
        row = _without_rewards(self.evaluation.run(self._options("eval", done)))
        row |= {
            "sampled": _without_rewards(row["sampled"]),
            "examples": list(map(_without_rewards, row["examples"])),
        }
        # The KL of a whole completion also grows with its length, so the best model goes by this.
        loss = row["held_out_loss"] = row["kl"] and row["kl"] / row["sampled"]["completion_length"]
        log.info("Held-out KL to the teacher after %s: %s nats a token.", steps(done), number(loss))
        return EvalResult(row, {"eval_kl": row["kl"], "held_out_loss": loss}, [])

    def summary(self, metrics: Row) -> str:
        length = metrics["completion_length"] or 0
        return f"KL to the teacher {number(metrics['loss'])} a token  length {length:.0f}"

    def _options(self, name: int | str, done: int) -> RolloutOptions:
        seed, size = (self.settings.seed, name), self.settings.num_generations
        return RolloutOptions(seed, size, self.runner.task.params, done, self.schedule.total_steps)


def _without_rewards(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in _OF_REWARDS}
