"""From `distill`'s settings to a job that is ready for its first step, or to a dry run."""

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.task import Task
from tetherlm.episodes.user_code import UserCode
from tetherlm.jobs.distill.step import DistillJob
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.on_policy.setup import (
    dry_run_with_trial,
    load_prompt_sets,
    open_runner,
    require_same_settings_and_code,
)
from tetherlm.jobs.on_policy.warnings import MetricWarnings
from tetherlm.progress import Callback, Progress
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import DistillSettings, TaskOptions
from tetherlm.trainer.resolve_model import model_source, reference_source
from tetherlm.training.loop import train
from tetherlm.training.run import open_run
from tetherlm.training.schedule import Schedule


def distill(
    given: DistillSettings,
    code: UserCode,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = model_source(given, tokenizer)
    settings = given.with_defaults(learning_rate=2e-4 if given.lora_r or source.is_adapter else 2e-5)
    with open_run("distill", given, source, progress) as run:
        task = Task(TaskOptions.of(settings), code, source, run.started)
        require_same_settings_and_code(run, settings, code, model=source.name)
        batches, held_out = load_prompt_sets(run, settings, task)
        schedule = Schedule.of(settings, settings.num_train_epochs, batches.per_epoch)

        spec = task.model_spec(run.world, batches.largest, settings.num_generations)
        spec = spec._replace(
            workload=spec.workload._replace(exact_kl=True),
            reference=reference_source(
                settings.teacher, source, settings.trust_remote_code, spec.max_length, role="teacher"
            ),
            reference_role="teacher",
            reference_in_4bit=settings.teacher_load_in_4bit,
        )
        trainer, runner = open_runner(run, settings, task, spec)
        if settings.dry_run:
            return dry_run_with_trial(trainer, runner, batches, schedule.total_steps)
        job = DistillJob(
            trainer,
            schedule,
            eval_steps=(settings.eval_steps or schedule.total_steps) if held_out else None,
            settings=settings,
            batches=batches,
            runner=runner,
            evaluation=Evaluation(held_out, runner, run.progress, with_greedy=False) if held_out else None,
            warnings=MetricWarnings(trainer.model.dtype),
        )
        return train(run, job, callback)
