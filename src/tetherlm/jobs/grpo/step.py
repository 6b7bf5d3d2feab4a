"""A GRPO step: sample and reward groups, find their advantages, and update the policy."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions, RolloutResult
from tetherlm.episodes.trajectory import Group, mean_of, trajectories_of
from tetherlm.episodes.user_code import AdvantageFunction
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.beta import AdaptiveBeta
from tetherlm.jobs.grpo.metrics import rollout_metrics, sample_rows, with_logged
from tetherlm.jobs.grpo.rollout_queue import RolloutQueue
from tetherlm.jobs.on_policy.logs import time_metrics
from tetherlm.jobs.on_policy.warnings import MetricWarnings
from tetherlm.ops.advantages import reward_advantages
from tetherlm.ops.loss import Objective, row_weights
from tetherlm.ops.upload import upload
from tetherlm.prompts.batches import Batches
from tetherlm.report.formatting import number, steps
from tetherlm.settings import GrpoSettings
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.job import EvalResult, Row, StepResult
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)

_WRITTEN_BY_THE_LOOP = ("step", "seconds", "eval_reward")


class _Terms(NamedTuple):
    """What the loss found for one group, a row for each trajectory. They stay on the device until the end."""

    logprobs: Tensor
    ref_logprobs: Tensor
    advantages: Tensor
    clipped_tokens: Tensor


@dataclass
class GrpoJob:
    """A step is one update. Each rollout serves `num_iterations` of them."""

    trainer: Trainer
    schedule: Schedule
    eval_steps: int | None
    settings: GrpoSettings
    batches: Batches
    runner: EpisodeRunner
    advantage_function: AdvantageFunction | None
    evaluation: Evaluation | None
    warnings: MetricWarnings

    def __post_init__(self) -> None:
        self._queue = RolloutQueue(
            self.runner,
            self.settings.max_staleness,
            self.batches.batch,
            lambda rollout: self._options(rollout, rollout),
            has_server=self.trainer.server is not None,
        )

    def step(self, done: int, state: Row) -> StepResult:
        settings, beta = self.settings, AdaptiveBeta(*state.get("beta", [self.settings.beta]))
        rollout, iteration = divmod(done, settings.num_iterations)
        drawn, started = state.get("prompts_drawn", 0), time.perf_counter()
        carried: Row = {}
        extra: Row = {}
        with ExitStack() as environments:
            if iteration:
                result = RolloutResult(list(map(Group.from_dict, state["rollout"])))
                extra["entropy"] = state["entropy"]
            elif settings.max_staleness:
                result = self._queue.advance(rollout, state.get("ahead", []), environments)
            else:
                start = drawn if settings.dynamic_sampling else self.batches.start_of(rollout)
                result, drawn, extra = self._roll_out(self._options(rollout, done), start)
            if result.groups and not iteration:
                self._weigh(result.groups)
            groups, of_update = self._backward(result.groups, beta.value)
            # Nothing may fail once the weights have changed, or the run could not be saved.
            if settings.max_staleness:
                carried["ahead"], sampling_ahead, extra["sampler_gap"] = self._queue.settle()
                result = RolloutResult.join([result, sampling_ahead], sum)
        stepping = time.perf_counter()
        of_update |= self.trainer.optim_step(self.schedule.rate(done))
        of_update["update_seconds"] += time.perf_counter() - stepping

        epoch = (
            drawn / len(self.batches.rows) if settings.dynamic_sampling else self.batches.epoch_after(rollout)
        )
        of_rollout = rollout_metrics(groups, beta.value, is_stale=settings.max_staleness > 0)
        metrics = {"epoch": epoch, **of_rollout, **of_update, **extra, **time_metrics(result)}
        self.warnings.observe(metrics, done + 1 == self.schedule.total_steps)
        self.warnings.observe_waiting(result.waited, time.perf_counter() - started, self.runner)
        if iteration + 1 < settings.num_iterations:
            carried |= {"rollout": list(map(Group.to_dict, groups)), "entropy": metrics.get("entropy")}
        elif settings.target_kl and groups:
            beta = beta.adapted(metrics["kl"], settings.target_kl, settings.beta)
        samples = [] if iteration else sample_rows(groups, done + 1, settings.log_samples)
        state = {"beta": list(beta), "prompts_drawn": drawn, **carried}
        return StepResult(with_logged(metrics, result.logged, _WRITTEN_BY_THE_LOOP), samples, state)

    def _roll_out(self, options: RolloutOptions, drawn: int) -> tuple[RolloutResult, int, Row]:
        """The groups of all processes, for the prompts after the first `drawn`; the new `drawn`; and metrics.

        With `dynamic_sampling`, the next prompts replace groups whose rewards tie.
        """
        world, groups, results = self.trainer.world, list[Group](), list[RolloutResult]()
        with self.trainer.sampling():
            for draw in range(1 + self.settings.dynamic_sampling):
                tied = [group for group in groups if group.is_tied]
                if draw and not tied:
                    break
                # A row may come again in the next epoch, and must then get other random numbers.
                reseeded = options._replace(seed=(*options.seed, "again", draw)) if draw else options
                prompts = world.own(partial(self.batches.after, drawn, len(tied)))
                shares = world.gather(partial(self.runner.run, world.share(prompts), reseeded))
                results.append(new := RolloutResult.join(shares, max))
                groups = [group for group in groups if group not in tied[: len(new.groups)]] + new.groups
                drawn += len(prompts)

        every, metrics = RolloutResult.join(results, sum), {}
        if self.settings.dynamic_sampling:
            reward = mean_of(one.reward for one in trajectories_of(every.groups))
            metrics = {"replaced_groups": len(every.groups) - len(groups), "drawn_reward": reward}
        return replace(every, groups=groups), drawn, metrics

    def _weigh(self, groups: list[Group]) -> None:
        """Fills in what depends on the whole rollout: centred rewards, and the loss's divisor."""
        settings, trajectories = self.settings, trajectories_of(groups)
        if function := self.advantage_function:
            by_group = [[one.reward for one in group.trajectories] for group in groups]
            centred, *_ = self.trainer.world.gather(
                lambda: [one for each in by_group for one in function(each)]
            )
        else:
            rewards = torch.tensor(
                [math.nan if one.reward is None else one.reward for one in trajectories], dtype=torch.float64
            )
            centred = reward_advantages(rewards, settings.num_generations, settings.scale_rewards).tolist()
        lengths = torch.tensor(
            [
                one.sampled_count * (one.finished or not settings.mask_truncated_completions)
                for one in trajectories
            ]
        )
        weights = row_weights(lengths, settings.loss_type, settings.max_completion_length) * (lengths > 0)
        for trajectory, reward, weight in zip(trajectories, centred, weights.tolist(), strict=True):
            trajectory.centred_reward, trajectory.weight = reward, weight

    def _backward(self, groups: list[Group], beta: float) -> tuple[list[Group], Row]:
        """Finds the gradient. Returns the groups, with their first log-probs and advantages, and metrics."""
        trainer, temperature, started = self.trainer, self.settings.temperature, time.perf_counter()
        objective, own = self._objective(beta), trainer.world.share(groups)
        episodes = [group.episodes for group in own]
        is_first = not any(one.logprobs for one in trajectories_of(groups))
        reference = (
            trainer.logprobs(episodes, reference=True, temperature=temperature) if beta and is_first else None
        )
        terms: dict[int, _Terms] = {}

        def loss(index: int, by_episode: list[Tensor]) -> Tensor:
            group, device = own[index], by_episode[0].device
            logprobs = _by_trajectory(group, by_episode)
            columns = [
                (one.sampled_count, one.weight, one.centred_reward, one.advantage, one.reward is not None)
                for one in group.trajectories
            ]
            lengths, weights, centred, advantages, is_scored = upload(columns, device, torch.float64).T
            mask = torch.arange(logprobs.shape[1], device=device) < (lengths * (weights > 0))[:, None]
            if is_first:
                # The training pass itself supplies k1, so the penalty costs no extra pass of the policy.
                old = logprobs.detach()
                ref = _by_trajectory(group, reference[index]) if reference else old
                advantages = objective.advantages(centred, old, ref, mask, is_scored * weights > 0, len(old))
            else:
                old = upload(_padded([one.logprobs for one in group.trajectories]), device)
                ref = upload(
                    _padded([one.ref_logprobs or one.logprobs for one in group.trajectories]), device
                )
            base = old
            if self._clips_to_sampler:
                base = upload(_padded([one.sampler_logprobs for one in group.trajectories]), device)
            value, clipped = objective.loss(logprobs, base, ref, advantages.float(), mask, weights.float())
            terms[index] = _Terms(old, ref, advantages, clipped)
            return value

        no_grad = {index for index, group in enumerate(own) if not (beta or group.has_signal)}
        trainer.forward_backward(episodes, loss, temperature=temperature, no_grad=no_grad)
        clipped = sum(_keep(own[index], found, has_reference=beta > 0) for index, found in terms.items())
        shares = trainer.world.gather(lambda: (own, clipped))

        groups = [group for share, _ in shares for group in share]
        trained_tokens = sum(one.sampled_count for one in trajectories_of(groups) if one.weight)
        clip_share = sum(count for _, count in shares) / max(1, trained_tokens)
        return groups, {"clip_share": clip_share, "update_seconds": time.perf_counter() - started}

    def evaluate(self, done: int) -> EvalResult:
        assert self.evaluation
        row = self.evaluation.run(self._options("eval", done))
        name, value = ("reward", row["sampled"]["reward"]) if row["sampled"]["rewards"] else ("KL", row["kl"])
        log.info("Held-out %s after %s: %s.", name, steps(done), number(value))
        return EvalResult(row, {"eval_reward": row["sampled"]["reward"]}, [])

    def summary(self, metrics: Row) -> str:
        kl = "" if metrics["kl"] is None else f"  KL {metrics['kl']:.3f}"
        return f"reward {number(metrics['reward'])}{kl}  length {metrics['completion_length'] or 0:.0f}"

    @property
    def _clips_to_sampler(self) -> bool:
        """With k1 under the current policy, old samples lead to the same optimum without any ratio.

        At beta 0 there is no k1, and PPO's clipped ratios to the sampler correct for their age.
        """
        return self.settings.max_staleness > 0 and self.settings.beta == 0

    def _options(self, name: int | str, done: int) -> RolloutOptions:
        seed, size = (self.settings.seed, name), self.settings.num_generations
        return RolloutOptions(seed, size, self.runner.task.params, done, self.schedule.total_steps)

    def _objective(self, beta: float) -> Objective:
        settings = self.settings
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        by_sequence = settings.importance_sampling_level == "sequence"
        return Objective(
            settings.kl, beta, settings.epsilon, high, settings.loss_type == "cispo", by_sequence
        )


def _by_trajectory(group: Group, by_episode: list[Tensor]) -> Tensor:
    """`(trajectories, T)`: each row joins the values of its episodes, and is padded with zeros."""
    rows = torch.cat(by_episode).split([one.sampled_count for one in group.trajectories])
    return pad_sequence(list(rows), batch_first=True)


def _padded(rows: list[list[float]]) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True)


def _keep(group: Group, terms: _Terms, has_reference: bool) -> int:
    """Notes in each trajectory what the logs and later updates need. Returns the count of clipped tokens."""
    rows = terms.logprobs.tolist(), terms.ref_logprobs.tolist(), terms.advantages.tolist()
    for trajectory, logprobs, ref_logprobs, advantage in zip(group.trajectories, *rows, strict=True):
        count = trajectory.sampled_count
        trajectory.logprobs, trajectory.advantage = logprobs[:count], advantage
        trajectory.ref_logprobs = ref_logprobs[:count] if has_reference else []
    return int(terms.clipped_tokens)
