"""GRPO: sample, reward, score, update."""

import logging
import math
import time
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

from tetherlm.episodes.groups import SampledGroup, samples_of
from tetherlm.episodes.player import Draw, Rollout, Sampler
from tetherlm.episodes.task import Task
from tetherlm.jobs.evaluate.job import Evaluation
from tetherlm.jobs.grpo.beta import Beta
from tetherlm.jobs.grpo.loss import Totals, Update, weigh
from tetherlm.jobs.grpo.metrics import Health, rollout_metrics, sample_rows, with_logged
from tetherlm.memory.costs import Demand
from tetherlm.memory.planner import Plan
from tetherlm.models.check import choose_route
from tetherlm.models.loading import Trainable, load_for_training
from tetherlm.models.source import ModelSource
from tetherlm.ops.loss import Objective
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.prompt_set import PromptSet
from tetherlm.rewards.judge import Judge
from tetherlm.settings import K3_REWARD_WARNING, GrpoSettings
from tetherlm.training.job import Evaluated, Row, Step
from tetherlm.training.loop import Loop
from tetherlm.training.optimizer import Optimizer
from tetherlm.training.result import DryRun, RunResult
from tetherlm.training.run import Run, open_run

log = logging.getLogger(__name__)

_WRITTEN_BY_THE_LOOP = ("step", "grad_norm", "learning_rate", "seconds", "eval_reward")


def train_grpo(
    settings: GrpoSettings, judge: Judge, tokenizer: Any, callback: Callback | None, progress: Progress
) -> RunResult | DryRun:
    source = ModelSource(settings.model, tokenizer, settings.trust_remote_code)
    task = Task(settings, judge, source)
    if settings.learning_rate is None:
        rate = 1e-5 if settings.lora_r or source.is_adapter else 1e-6
        settings = settings.model_copy(update={"learning_rate": rate})
    with open_run("grpo", settings, progress) as run:
        if settings.kl == "k3-reward" and settings.beta:
            log.warning(K3_REWARD_WARNING)
        run.settle(settings, model=source.name, reward=judge.labels)
        run.require_same(reward=judge.labels)
        if not settings.allow_changed_reward:
            run.require_same(reward_fingerprint=judge.fingerprint)
        run.identity["reward_fingerprint"] = judge.fingerprint
        prompts = run.stack.enter_context(closing(task.load(settings.prompts, run.progress)))
        run.require_same(prompts_fingerprint=prompts.fingerprint)
        held_out = None
        if settings.eval_prompts is not None:
            held_out = run.stack.enter_context(closing(task.load(settings.eval_prompts, run.progress)))

        run.progress("Loading the model")
        trainable = load_for_training(source, settings, run.world.device)
        run.stack.enter_context(trainable.model)
        run.require_same(model_fingerprint=trainable.fingerprint)
        job = GrpoJob(run, task, trainable, prompts)
        if settings.dry_run:
            return job.dry_run()
        earlier = run.earlier_result(job.total_steps)
        return earlier or Loop(run, job.ready_to_train(held_out), callback).train()


class GrpoJob:
    """A step is one update. Each rollout serves `num_iterations` of them."""

    def __init__(self, run: Run, task: Task, trainable: Trainable, prompts: PromptSet) -> None:
        self._run, self._world, self._trainable, self._prompts = run, run.world, trainable, prompts
        self._settings: GrpoSettings = run.settings
        self.model, self.tokenizer, settings = trainable.model, task.source.tokenizer, self._settings
        self._rollouts_an_epoch = math.ceil(len(prompts) / settings.prompts_per_step)
        rollouts = math.ceil(round(settings.num_train_epochs * self._rollouts_an_epoch, 6))
        self.total_steps = settings.max_steps or max(1, rollouts) * settings.num_iterations

        choose_route(self.model, task.longest_prompt + settings.max_completion_length)
        task.judge.prepare(str(self.model.device))
        groups = math.ceil(min(settings.prompts_per_step, len(prompts)) / run.world.size)
        lengths = task.longest_prompt, settings.max_completion_length
        self.memory = run.plan_memory(
            trainable, Demand(groups, settings.num_generations, *lengths, settings.beta > 0)
        )
        self._sampler, self._health = Sampler(task, self.model, self.memory), Health()

    def ready_to_train(self, held_out: PromptSet | None) -> "GrpoJob":
        """Allocates what only training needs. The reference is copied before any checkpoint is loaded."""
        run, settings = self._run, self._settings
        self._reference = run.stack.enter_context(self.model.frozen_copy()) if settings.beta else None
        self.optimizer = run.stack.enter_context(
            closing(Optimizer(self._trainable, run.world, settings.max_grad_norm))
        )
        self._evaluation = held_out and Evaluation(
            self._sampler, self._reference, held_out, run.world, run.progress
        )
        self.eval_steps = (settings.eval_steps or self.total_steps) if held_out else None
        return self

    def gradient(self, done: int, carry: Row) -> Step:
        settings, world = self._settings, self._world
        number, use = divmod(done, settings.num_iterations)
        beta = Beta(*carry.get("beta", [settings.beta]))
        if use:
            rollout = Rollout(list(map(SampledGroup.from_json, carry["rollout"])), {}, 0.0, 0.0)
        else:
            rollout = self._rollout(number, done)
            weigh(rollout.groups, settings)

        started = time.perf_counter()
        backward = partial(self._backward, world.share(rollout.groups), beta.value, use == 0)
        shares = world.gather(lambda: self.memory.within("update", backward))
        groups = [group for share, _ in shares for group in share]
        metrics = self._metrics(
            number, rollout._replace(groups=groups), [totals for _, totals in shares], beta.value, started
        )
        self._health.observe(metrics, done + 1 == self.total_steps)

        reused = use + 1 < settings.num_iterations
        if settings.target_kl and not reused:
            beta = beta.adapted(metrics["kl"], settings.target_kl, settings.beta)
        carry = {"beta": list(beta), "rollout": [group.to_json() for group in groups if reused]}
        return Step(metrics, [] if use else sample_rows(groups, done + 1, settings.log_samples), carry)

    def evaluate(self, done: int) -> Evaluated:
        assert self._evaluation
        row = self._evaluation.run(self._draw("eval", done))
        log.info("Held-out reward after %d steps: %s.", done, _number(row["sampled"]["reward"]))
        return Evaluated(row, {"eval_reward": row["sampled"]["reward"]}, [])

    def summary(self, metrics: Row) -> str:
        kl = "" if metrics["kl"] is None else f"  KL {_number(metrics['kl'])}"
        return f"reward {_number(metrics['reward'])}{kl}  length {metrics['completion_length']:.0f}"

    def dry_run(self) -> DryRun:
        first, longest = next(iter(self._prompts)), self._sampler.task.longest_prompt
        group = self._sampler([first], self._draw("trial", 0)._replace(group_size=2)).groups[0]
        sample, seen = group.samples[0], self.tokenizer.decode(group.prompt_ids)
        rewards = (f"{name} {_number(value)}" for name, value in sample.rewards.items())
        return DryRun(
            {
                "Prompts": f"{len(self._prompts):,}, the longest of {longest:,} tokens",
                "Steps": f"{self.total_steps:,}",
                "Path": str(self.model.route),
                "Memory": str(self.memory),
                f"The first prompt as the model sees it ({first.location})": seen,
                "A trial completion": sample.text,
                "Its rewards": ", ".join(rewards),
            }
        )

    def _draw(self, stream: int | str, done: int) -> Draw:
        settings = self._settings
        return Draw(
            (settings.seed, stream), settings.num_generations, settings.temperature, done, self.total_steps
        )

    def _rollout(self, number: int, done: int) -> Rollout:
        """Of all processes. Each samples and rewards whole groups."""
        size, (epoch, place) = self._settings.prompts_per_step, divmod(number, self._rollouts_an_epoch)

        def own_share() -> Rollout:
            prompts = self._prompts.batch(size, seed=self._settings.seed, epoch=epoch, start=place * size)
            return self._sampler(self._world.share(prompts), self._draw(number, done))

        groups, logged, rollout_seconds, reward_seconds = zip(*self._world.gather(own_share), strict=True)
        means = {name: fmean(one[name] for one in logged if name in one) for each in logged for name in each}
        return Rollout(
            [group for share in groups for group in share], means, max(rollout_seconds), max(reward_seconds)
        )

    def _backward(
        self, groups: list[SampledGroup], beta: float, first_use: bool, plan: Plan
    ) -> tuple[list[SampledGroup], Totals]:
        settings = self._settings
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        objective = Objective(settings.kl, beta, settings.epsilon, high)
        self.optimizer.zero_gradient()
        update = Update(self.model, self._reference, objective, settings.temperature, plan)
        return groups, update.backward(groups, first_use)

    def _metrics(
        self, number: int, rollout: Rollout, totals: list[Totals], beta: float, started: float
    ) -> Row:
        update_seconds = time.perf_counter() - started
        trained_tokens = sum(len(sample.ids) for sample in samples_of(rollout.groups) if sample.weight)
        metrics = {
            "epoch": (number + 1) / self._rollouts_an_epoch,
            **rollout_metrics(rollout.groups, beta),
            "clip_share": sum(each.clipped_tokens for each in totals) / max(1, trained_tokens),
            "loss": sum(each.loss for each in totals),
            "rollout_seconds": rollout.rollout_seconds,
            "reward_seconds": rollout.reward_seconds,
            "update_seconds": update_seconds,
        }
        return with_logged(metrics, rollout.logged_by_rewards, _WRITTEN_BY_THE_LOOP)


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
