"""From `grpo`'s settings to a job that is ready for its first step, or to a dry run."""

import logging

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.task import Task
from tetherlm.episodes.user_code import UserCode
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.step import GrpoJob
from tetherlm.jobs.on_policy.setup import (
    dry_run_with_trial,
    load_prompt_sets,
    open_runner,
    require_same_settings_and_code,
)
from tetherlm.jobs.on_policy.warnings import MetricWarnings
from tetherlm.progress import Callback, Progress
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import K3_REWARD_WARNING, GrpoSettings
from tetherlm.trainer.resolve_model import model_source, reference_source
from tetherlm.training.loop import train
from tetherlm.training.run import open_run
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)


def train_grpo(
    given: GrpoSettings,
    code: UserCode,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = model_source(given, tokenizer)
    settings = given.with_defaults(learning_rate=1e-5 if given.lora_r or source.is_adapter else 1e-6)
    with open_run("grpo", given, source, progress) as run:
        _advise_on_choices(settings, has_rewards=bool(code.rewards.names))
        task = Task(settings, code, source, run.started)
        advantage = code.advantage_function and code.advantage_function.function.label
        require_same_settings_and_code(
            run, settings, code, model=source.name, reward=code.rewards.labels, advantage_function=advantage
        )
        batches, held_out = load_prompt_sets(run, settings, task)
        schedule = Schedule.of(
            settings, settings.num_train_epochs, batches.per_epoch, settings.num_iterations
        )

        spec = task.model_spec(run.world, batches.largest, settings.num_generations)
        workload = spec.workload._replace(
            keeps_reference=settings.beta > 0 and settings.reference is None,
            data_bytes=spec.workload.data_bytes * (1 + settings.max_staleness),
        )
        reference = reference_source(settings.reference, source, settings.trust_remote_code, spec.max_length)
        trainer, runner = open_runner(
            run, settings, task, spec._replace(workload=workload, reference=reference)
        )
        if settings.dry_run:
            return dry_run_with_trial(trainer, runner, batches, schedule.total_steps)
        job = GrpoJob(
            trainer,
            schedule,
            eval_steps=(settings.eval_steps or schedule.total_steps) if held_out else None,
            settings=settings,
            batches=batches,
            runner=runner,
            advantage_function=code.advantage_function,
            evaluation=Evaluation(held_out, runner, run.progress, settings.pass_reward) if held_out else None,
            warnings=MetricWarnings(
                trainer.model.dtype, settings.pass_reward or next(iter(code.rewards.names), None)
            ),
        )
        return train(run, job, callback)


def _advise_on_choices(settings: GrpoSettings, has_rewards: bool) -> None:
    if settings.kl == "k3-reward" and settings.beta:
        log.warning(K3_REWARD_WARNING)
    if settings.loss_type == "cispo" and (settings.epsilon_high or settings.epsilon) < 1:
        log.warning(
            "With cispo, epsilon_high caps a token's ratio itself, as in TRL. Set it above 1, such as 5."
        )
    if not has_rewards:
        log.info("With no reward, `tetherlm distill --teacher MODEL` learns the same in far fewer steps.")
