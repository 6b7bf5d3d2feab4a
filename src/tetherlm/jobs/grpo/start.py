"""From `grpo`'s settings to a job that is ready for its first step, or to a dry run."""

import hashlib
import logging
import math

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.groups import exchange_metrics
from tetherlm.episodes.player import Player, Round
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.collecting import Collector
from tetherlm.jobs.grpo.job import GrpoJob
from tetherlm.jobs.grpo.metrics import Health
from tetherlm.jobs.opening import open_for_training
from tetherlm.jobs.task import Task
from tetherlm.jobs.training import checked_settings, make_learner, opened_run, plan_memory, train
from tetherlm.jobs.user_code import UserCode
from tetherlm.models.layers import remove_our_forwards
from tetherlm.models.source import ModelSource
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.prompt_set import PromptSet
from tetherlm.report.conversations import transcript
from tetherlm.report.wording import number
from tetherlm.rewards.judge import Judge
from tetherlm.rollout.engine import Engines
from tetherlm.settings import K3_REWARD_WARNING, GrpoSettings
from tetherlm.training.result import DryRun, RunResult
from tetherlm.training.run import Run

log = logging.getLogger(__name__)


def train_grpo(
    given: GrpoSettings,
    code: UserCode,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = ModelSource(given.model, tokenizer, given.trust_remote_code, given.chat_template_path)
    settings = given.with_defaults(learning_rate=1e-5 if given.lora_r or source.is_adapter else 1e-6)
    with opened_run("grpo", settings, progress) as run:
        _warn_of_choices(settings)
        task = Task(settings, code, source, run.started)
        described = _checked_with_code(run, given, settings, code, source.name)
        # As in TRL, an environment may supply every prompt.
        blank = [{"prompt": ""}] * settings.prompts_per_step
        prompts = task.load(blank if settings.prompts is None else settings.prompts, run.stack, run.progress)
        run.require_same(prompts_fingerprint=prompts.fingerprint)
        held_out = (
            None
            if settings.eval_prompts is None
            else task.load(settings.eval_prompts, run.stack, run.progress)
        )
        rollouts = math.ceil(
            round(settings.num_train_epochs * math.ceil(len(prompts) / settings.prompts_per_step), 6)
        )
        total_steps = settings.max_steps or max(1, rollouts) * settings.num_iterations

        model, _ = trainable = open_for_training(run, source, settings, task.longest_episode)
        code.judge.prepare(str(model.device))
        groups = math.ceil(min(settings.prompts_per_step, len(prompts)) / run.world.size)
        workload = task.workload(groups, settings.num_generations, keeps_reference=settings.beta > 0)
        engines = Engines(model)
        planner = plan_memory(run, trainable, workload, settings.memory, engines.release)
        player, sampling = task.player(engines, planner), task.sampling()
        if settings.dry_run:
            return _dry_run(
                player, code.judge, prompts, Round((settings.seed, "trial"), 2, sampling), total_steps
            )
        if earlier := run.earlier_result(total_steps):
            return earlier

        reference = model.frozen_copy() if settings.beta else None  # Before any checkpoint is loaded.
        if reference:
            run.stack.callback(remove_our_forwards, reference.module)
        job = GrpoJob(
            settings,
            Collector(
                prompts,
                player,
                code.judge,
                run.world,
                settings.seed,
                settings.prompts_per_step,
                settings.dynamic_sampling,
            ),
            sampling,
            code.advantage_function,
            reference,
            make_learner(run, trainable, planner, settings, total_steps),
            Evaluation(held_out, player, code.judge, reference, run.world, run.progress)
            if held_out
            else None,
            Health(model.dtype, has_rewards=bool(code.judge.names)),
        )
        return train(run, job, source.files_to_save(task.end_ids), settings, described, callback)


def _warn_of_choices(settings: GrpoSettings) -> None:
    if settings.kl == "k3-reward" and settings.beta:
        log.warning(K3_REWARD_WARNING)
    if settings.loss_type == "cispo" and (settings.epsilon_high or settings.epsilon) < 1:
        log.warning(
            "With cispo, epsilon_high caps a token's ratio itself, as in TRL. Set it above 1, such as 5."
        )


def _checked_with_code(
    run: Run, given: GrpoSettings, settings: GrpoSettings, code: UserCode, model: str
) -> dict[str, object]:
    """The settings as run.json shows them. Refuses changes to them, or to the user's code."""
    advantage = code.advantage_function
    labels = {
        "reward": code.judge.labels,
        "advantage_function": advantage and advantage.label,
        **code.toolkit.labels,
    }
    described = checked_settings(run, given, settings, model=model, **labels)
    run.require_same(reward=code.judge.labels)
    fingerprints = {
        "reward_fingerprint": code.judge.fingerprint,
        "tools_fingerprint": code.toolkit.fingerprint,
        "advantage_function_fingerprint": advantage and hashlib.sha256(advantage.code).hexdigest(),
    }
    run.require_same(fingerprints if settings.allow_changed_reward else (), **fingerprints)
    return described


def _dry_run(player: Player, judge: Judge, prompts: PromptSet, trial: Round, total_steps: int) -> DryRun:
    first, tokenizing = next(iter(prompts)), player.rules.tokenizing
    with player.playing([first], trial) as played:
        [group], _ = reward_groups(judge, tokenizing, [first], played, trial, TrainerState(0, total_steps))
    one, rewards = group.played[0], group.rewards[0].by_function
    facts = {
        "Prompts": f"{len(prompts):,}, the longest of {player.planner.workload.prompt_length:,} tokens",
        "Steps": f"{total_steps:,}",
        "Path": str(player.engines.model.route),
        "Memory": str(player.planner),
        f"The first prompt as the model sees it ({first.location})": tokenizing.tokenizer.decode(
            one.episode.prompt_ids
        ),
        "A trial completion": transcript(one.exchange.messages) if one.exchange else one.text,
        "Its rewards": ", ".join(f"{name} {number(value)}" for name, value in rewards.items()) or "none",
    }
    if player.rules.reads_calls:
        share = exchange_metrics(group.played)["tool_error_share"]
        facts["Tool errors"] = "no tool was called" if share is None else f"{share:.0%} of the trial's calls"
    return DryRun(facts)
