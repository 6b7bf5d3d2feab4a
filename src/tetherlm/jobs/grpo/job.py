"""A GRPO step: play, reward, score, update, record."""

import logging
import time
from dataclasses import dataclass, replace

from tetherlm.episodes.groups import Group
from tetherlm.episodes.rewarding import TrainerState
from tetherlm.episodes.runner import Round
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.batch import Rollout
from tetherlm.jobs.grpo.beta import Beta
from tetherlm.jobs.grpo.collecting import Collected, Collector
from tetherlm.jobs.grpo.loss import GrpoLoss
from tetherlm.jobs.grpo.metrics import Health, rollout_metrics, sample_rows, with_logged
from tetherlm.jobs.grpo.weighting import weigh
from tetherlm.ops.loss import Objective
from tetherlm.report.wording import number
from tetherlm.rewards.loading import UserObject
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.settings import GrpoSettings
from tetherlm.training.job import Evaluated, Row, Step
from tetherlm.training.learner import Learner

log = logging.getLogger(__name__)

_WRITTEN_BY_THE_LOOP = ("step", "seconds", "eval_reward")


@dataclass(frozen=True)
class GrpoJob:
    """A step is one update. Each rollout serves `num_iterations` of them."""

    settings: GrpoSettings
    collector: Collector
    sampling: SamplingParams
    advantage_function: UserObject | None
    learner: Learner
    evaluation: Evaluation | None
    health: Health

    @property
    def eval_steps(self) -> int | None:
        return (self.settings.eval_steps or self.learner.schedule.total_steps) if self.evaluation else None

    def step(self, done: int, state: Row) -> Step:
        settings, beta = self.settings, Beta(*state.get("beta", [self.settings.beta]))
        rollout_number, use = divmod(done, settings.num_iterations)
        drawn = state.get("prompts_drawn", self.collector.drawn_before(rollout_number + bool(use)))
        if use:
            collected = Collected([], {"rollout_seconds": 0.0, "reward_seconds": 0.0}, {}, drawn)
            rollout = Rollout.from_stored(state["rollout"])
        else:
            with self.learner.sampling():
                collected = self.collector.collect(
                    self._round(rollout_number), drawn, self._trainer_state(done)
                )
            rollout = self._weighed(collected.groups)
        rollout, of_update = self._update(rollout, beta.value)

        epoch = (rollout_number + 1) / self.collector.rollouts_an_epoch
        if settings.dynamic_sampling:
            epoch = collected.prompts_drawn / len(self.collector.prompts)
        metrics = {"epoch": epoch, **rollout_metrics(rollout, beta.value), **of_update, **collected.metrics}
        self.health.observe(metrics, done + 1 == self.learner.schedule.total_steps)
        is_reused = use + 1 < settings.num_iterations
        if settings.target_kl and not is_reused:
            beta = beta.adapted(metrics["kl"], settings.target_kl, settings.beta)
        state = {
            "beta": beta.stored(),
            "prompts_drawn": collected.prompts_drawn,
            "rollout": rollout.stored() if is_reused else [],
        }
        samples = [] if use else sample_rows(rollout, done + 1, settings.log_samples)
        return Step(with_logged(metrics, collected.logged, _WRITTEN_BY_THE_LOOP), samples, state)

    def evaluate(self, done: int) -> Evaluated:
        assert self.evaluation
        with self.learner.sampling():
            row = self.evaluation.run(self._round("eval"), self._trainer_state(done))
        log.info("Held-out reward after %d steps: %s.", done, number(row["sampled"]["reward"]))
        return Evaluated(row, {"eval_reward": row["sampled"]["reward"]}, [])

    def summary(self, metrics: Row) -> str:
        kl = "" if metrics["kl"] is None else f"  KL {metrics['kl']:.3f}"
        return f"reward {number(metrics['reward'])}{kl}  length {metrics['completion_length']:.0f}"

    def _round(self, stream: int | str) -> Round:
        return Round((self.settings.seed, stream), self.settings.num_generations, self.sampling)

    def _trainer_state(self, done: int) -> TrainerState:
        return TrainerState(done, self.learner.schedule.total_steps)

    def _weighed(self, groups: list[Group]) -> Rollout:
        # Through `gather`, so that a failure of the user's function stops every process in step.
        weightings = self.learner.world.gather(lambda: weigh(groups, self.settings, self.advantage_function))
        return Rollout(groups, weightings[0])

    def _update(self, rollout: Rollout, beta: float) -> tuple[Rollout, Row]:
        """Takes the optimizer's step. Returns the rollout with its scores, and the update's metrics."""
        settings, started = self.settings, time.perf_counter()
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        by_sequence = settings.importance_sampling_level == "sequence"
        objective = Objective(
            settings.kl, beta, settings.epsilon, high, settings.loss_type == "cispo", by_sequence
        )
        loss = GrpoLoss(rollout, objective, self.learner.model, self.learner.reference, settings.temperature)
        # An environment may have made a long prompt in another process.
        longest = max(len(episode.prompt_ids) for episode in rollout.episodes)
        self.learner.world.gather(lambda: self.learner.planner.cover(longest))
        update = self.learner.step(rollout.episodes, rollout.members, loss)
        if scored := {index: one for report in update.reports for index, one in report.scored.items()}:
            rollout = replace(rollout, scored=[scored[index] for index in range(len(scored))])
        pairs = zip(rollout.episodes, rollout.weightings, strict=True)
        trained_tokens = sum(episode.sampled_count for episode, weighting in pairs if weighting.weight)
        clip_share = sum(report.clipped_tokens for report in update.reports) / max(1, trained_tokens)
        return rollout, {
            "clip_share": clip_share,
            **update.metrics,
            "update_seconds": time.perf_counter() - started,
        }
