"""From `grpo`'s settings to a job that is ready for its first step, or to a dry run."""

import logging
import math

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.player import Player, Round
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.job import GrpoJob, rollouts_an_epoch
from tetherlm.jobs.grpo.metrics import Health
from tetherlm.jobs.opening import open_for_training
from tetherlm.jobs.task import Task
from tetherlm.jobs.training import checked_settings, make_learner, opened_run, plan_memory, train
from tetherlm.models.layers import remove_our_forwards
from tetherlm.models.source import ModelSource
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.prompt_set import PromptSet
from tetherlm.report.wording import number
from tetherlm.rewards.judge import Judge
from tetherlm.rollout.engine import Engines
from tetherlm.settings import K3_REWARD_WARNING, GrpoSettings
from tetherlm.training.result import DryRun, RunResult

log = logging.getLogger(__name__)


def train_grpo(
    given: GrpoSettings,
    judge: Judge,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = ModelSource(given.model, tokenizer, given.trust_remote_code)
    settings = given.with_defaults(learning_rate=1e-5 if given.lora_r or source.is_adapter else 1e-6)
    task = Task(settings, judge, source)
    with opened_run("grpo", settings, progress) as run:
        if settings.kl == "k3-reward" and settings.beta:
            log.warning(K3_REWARD_WARNING)
        described = checked_settings(run, given, settings, model=source.name, reward=judge.labels)
        run.require_same(reward=judge.labels)
        accepted = {"reward_fingerprint"} if settings.allow_changed_reward else set()
        run.require_same(reward_fingerprint=judge.fingerprint, accepted=accepted)
        prompts = task.load(settings.prompts, run.stack, run.progress)
        run.require_same(prompts_fingerprint=prompts.fingerprint)
        held_out = (
            None
            if settings.eval_prompts is None
            else task.load(settings.eval_prompts, run.stack, run.progress)
        )
        rollouts = math.ceil(round(settings.num_train_epochs * rollouts_an_epoch(prompts, settings), 6))
        total_steps = settings.max_steps or max(1, rollouts) * settings.num_iterations

        model, _ = trainable = open_for_training(run, source, settings, task.longest_episode)
        judge.prepare(str(model.device))
        groups = math.ceil(min(settings.prompts_per_step, len(prompts)) / run.world.size)
        workload = task.workload(groups, settings.num_generations, keeps_reference=settings.beta > 0)
        engines = Engines(model)
        planner = plan_memory(run, trainable, workload, settings.memory, engines.release)
        player, sampling = task.player(engines, planner), task.sampling(model)
        if settings.dry_run:
            return _dry_run(player, judge, prompts, Round((settings.seed, "trial"), 2, sampling), total_steps)
        if earlier := run.earlier_result(total_steps):
            return earlier

        reference = model.frozen_copy() if settings.beta else None  # Before any checkpoint is loaded.
        if reference:
            run.stack.callback(remove_our_forwards, reference.module)
        learner = make_learner(run, trainable, planner, settings, total_steps)
        evaluation = held_out and Evaluation(held_out, player, judge, reference, run.world, run.progress)
        job = GrpoJob(
            settings,
            prompts,
            player,
            sampling,
            judge,
            reference,
            learner,
            evaluation or None,
            Health(model.dtype),
        )
        return train(run, job, source.tokenizer, settings, described, callback)


def _dry_run(player: Player, judge: Judge, prompts: PromptSet, trial: Round, total_steps: int) -> DryRun:
    first = next(iter(prompts))
    [group], _ = reward_groups(
        judge, [first], player.play([first], trial), trial, TrainerState(0, total_steps)
    )
    played, rewards = group.played[0], group.rewards[0].by_function
    return DryRun(
        {
            "Prompts": f"{len(prompts):,}, the longest of {player.longest_prompt:,} tokens",
            "Steps": f"{total_steps:,}",
            "Path": str(player.engines.model.route),
            "Memory": str(player.planner),
            f"The first prompt as the model sees it ({first.location})": player.tokenizer.decode(
                played.episode.prompt_ids
            ),
            "A trial completion": played.text,
            "Its rewards": ", ".join(f"{name} {number(value)}" for name, value in rewards.items()),
        }
    )
