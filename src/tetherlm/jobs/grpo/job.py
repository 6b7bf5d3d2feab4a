"""A GRPO step: play, reward, score, update, record."""

import logging
import math
import time
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from tetherlm.episodes.groups import Group
from tetherlm.episodes.player import Player, Round
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.beta import Beta
from tetherlm.jobs.grpo.loss import GrpoLoss, weigh
from tetherlm.jobs.grpo.metrics import Health, rollout_metrics, sample_rows, with_logged
from tetherlm.jobs.grpo.rollout import Rollout
from tetherlm.models.language_model import LanguageModel
from tetherlm.ops.loss import Objective
from tetherlm.prompts.prompt_set import PromptSet
from tetherlm.report.wording import number
from tetherlm.rewards.judge import Judge
from tetherlm.rollout.sampling import Sampling
from tetherlm.settings import GrpoSettings
from tetherlm.training.job import Evaluated, Row, Step
from tetherlm.training.learner import Learner

log = logging.getLogger(__name__)

_WRITTEN_BY_THE_LOOP = ("step", "seconds", "eval_reward")


class _Collected(NamedTuple):
    """Rewarded groups, what the rewards gave to `log_metric`, and the seconds that each phase took."""

    groups: list[Group]
    logged: dict[str, float]
    rollout_seconds: float = 0.0
    reward_seconds: float = 0.0


@dataclass(frozen=True)
class GrpoJob:
    """A step is one update. Each rollout serves `num_iterations` of them."""

    settings: GrpoSettings
    prompts: PromptSet
    player: Player
    sampling: Sampling
    judge: Judge
    reference: LanguageModel | None
    learner: Learner
    evaluation: Evaluation | None
    health: Health

    @property
    def eval_steps(self) -> int | None:
        return (self.settings.eval_steps or self.learner.schedule.total_steps) if self.evaluation else None

    def step(self, done: int, state: Row) -> Step:
        settings, beta = self.settings, Beta(*state.get("beta", [self.settings.beta]))
        rollout_number, use = divmod(done, settings.num_iterations)
        if use:
            collected, rollout = _Collected([], {}), Rollout.from_stored(state["rollout"])
        else:
            collected = self._play_and_reward(rollout_number, done)
            rollout = Rollout(collected.groups, weigh(collected.groups, settings))
        rollout, of_update = self._update(rollout, beta.value)

        metrics = {
            "epoch": (rollout_number + 1) / rollouts_an_epoch(self.prompts, settings),
            **rollout_metrics(rollout, beta.value),
            **of_update,
            "rollout_seconds": collected.rollout_seconds,
            "reward_seconds": collected.reward_seconds,
        }
        self.health.observe(metrics, done + 1 == self.learner.schedule.total_steps)
        is_reused = use + 1 < settings.num_iterations
        if settings.target_kl and not is_reused:
            beta = beta.adapted(metrics["kl"], settings.target_kl, settings.beta)
        return Step(
            with_logged(metrics, collected.logged, _WRITTEN_BY_THE_LOOP),
            [] if use else sample_rows(rollout, done + 1, settings.log_samples),
            {"beta": [beta.value, beta.smoothed_kl], "rollout": rollout.stored() if is_reused else []},
        )

    def evaluate(self, done: int) -> Evaluated:
        assert self.evaluation
        row = self.evaluation.run(self._round("eval"), TrainerState(done, self.learner.schedule.total_steps))
        log.info("Held-out reward after %d steps: %s.", done, number(row["sampled"]["reward"]))
        return Evaluated(row, {"eval_reward": row["sampled"]["reward"]}, [])

    def summary(self, metrics: Row) -> str:
        kl = "" if metrics["kl"] is None else f"  KL {metrics['kl']:.3f}"
        return f"reward {number(metrics['reward'])}{kl}  length {metrics['completion_length']:.0f}"

    def _round(self, stream: int | str) -> Round:
        return Round((self.settings.seed, stream), self.settings.num_generations, self.sampling)

    def _play_and_reward(self, rollout_number: int, done: int) -> _Collected:
        """Each process plays and rewards its share of this step's prompts, and all get every group."""
        size, world, round = self.settings.prompts_per_step, self.learner.world, self._round(rollout_number)
        epoch, place = divmod(rollout_number, rollouts_an_epoch(self.prompts, self.settings))

        def own_share() -> _Collected:
            prompts = world.share(
                self.prompts.batch(size, seed=self.settings.seed, epoch=epoch, start=place * size)
            )
            if not prompts:
                return _Collected([], {})
            started = time.perf_counter()
            played = self.player.play(prompts, round)
            played_at, state = time.perf_counter(), TrainerState(done, self.learner.schedule.total_steps)
            groups, logged = reward_groups(self.judge, prompts, played, round, state)
            return _Collected(groups, logged, played_at - started, time.perf_counter() - played_at)

        groups, logged, rollout_seconds, reward_seconds = zip(*world.gather(own_share), strict=True)
        means = {name: fmean(one[name] for one in logged if name in one) for each in logged for name in each}
        return _Collected(
            [one for share in groups for one in share], means, max(rollout_seconds), max(reward_seconds)
        )

    def _update(self, rollout: Rollout, beta: float) -> tuple[Rollout, Row]:
        """Takes the optimizer's step. Returns the rollout with its scores, and the update's metrics."""
        settings, started = self.settings, time.perf_counter()
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        objective = Objective(settings.kl, beta, settings.epsilon, high)
        loss = GrpoLoss(rollout, objective, self.learner.model, self.reference, settings.temperature)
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


def rollouts_an_epoch(prompts: PromptSet, settings: GrpoSettings) -> int:
    return math.ceil(len(prompts) / settings.prompts_per_step)
