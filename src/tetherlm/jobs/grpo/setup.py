"""From `grpo`'s settings to a job that is ready for its first step, or to a dry run."""

import hashlib
import logging
import math
from contextlib import closing

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import turn_metrics
from tetherlm.episodes.user_code import UserCode
from tetherlm.files import expand_home
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.metrics import MetricWarnings
from tetherlm.jobs.grpo.step import GrpoJob
from tetherlm.jobs.migrations import columns_for
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.report.conversations import transcript
from tetherlm.report.formatting import number
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import K3_REWARD_WARNING, GrpoSettings
from tetherlm.trainer.loading import ModelSpec, ServerSpec
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.loop import train
from tetherlm.training.run import Run, dry_run, open_run
from tetherlm.training.schedule import Schedule

log = logging.getLogger(__name__)

_FOR_VLLM = ".vllm-weights"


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
        _warn_of_choices(settings)
        task = Task(settings, code, source, run.started)
        _require_same_settings_and_code(run, settings, code, source.name)

        # As in TRL, an environment may supply every prompt.
        blank = [{"prompt": ""}] * settings.prompts_per_step
        with columns_for(run, task.chat, Columns) as columns:
            rows = blank if settings.prompts is None else settings.prompts
            prompts = task.load(rows, run.stack, run.progress, columns)
            run.require_same(prompts_fingerprint=prompts.fingerprint)
        held_out = None
        if settings.eval_prompts is not None:
            held_out = task.load(settings.eval_prompts, run.stack, run.progress, columns)
        rollouts_per_epoch = math.ceil(len(prompts) / settings.prompts_per_step)
        schedule = Schedule.of(
            settings, settings.num_train_epochs, rollouts_per_epoch, settings.num_iterations
        )

        spec = task.model_spec(
            run.world,
            min(settings.prompts_per_step, len(prompts)),
            settings.num_generations,
            settings.reference,
            settings.trust_remote_code,
            copies_start=settings.beta > 0 and settings.reference is None,
        )
        if settings.vllm_server_base_url:
            spec = _with_server(spec, settings, settings.vllm_server_base_url)
        data_bytes = spec.workload.data_bytes * (1 + settings.max_staleness)
        trainer = run.open_trainer(spec._replace(workload=spec.workload._replace(data_bytes=data_bytes)))
        runner = run.stack.enter_context(closing(EpisodeRunner(trainer, task)))
        if settings.dry_run:
            data = {"Prompts": f"{len(prompts):,}, the longest of {spec.workload.prompt_length:,} tokens"}
            trial = RolloutOptions((settings.seed, "trial"), 2, task.params, 0, schedule.total_steps)
            return dry_run(trainer, schedule.total_steps, data, _trial(runner, next(iter(prompts)), trial))
        job = GrpoJob(
            trainer,
            schedule,
            eval_steps=(settings.eval_steps or schedule.total_steps) if held_out else None,
            settings=settings,
            prompts=prompts,
            runner=runner,
            advantage_function=code.advantage_function,
            evaluation=Evaluation(held_out, runner, run.progress, settings.pass_reward) if held_out else None,
            warnings=MetricWarnings(trainer.model.dtype, has_rewards=bool(code.rewards.names)),
        )
        return train(run, job, callback)


def _with_server(spec: ModelSpec, settings: GrpoSettings, url: str) -> ModelSpec:
    output = expand_home(settings.output_dir).resolve()
    # A dry run must leave the output folder alone.
    folder = output.with_name(f".{output.name}{_FOR_VLLM}") if settings.dry_run else output / _FOR_VLLM
    server = ServerSpec(url, settings.vllm_server_timeout, folder)
    return spec._replace(server=server, workload=spec.workload._replace(samples=False))


def _warn_of_choices(settings: GrpoSettings) -> None:
    if settings.kl == "k3-reward" and settings.beta:
        log.warning(K3_REWARD_WARNING)
    if settings.loss_type == "cispo" and (settings.epsilon_high or settings.epsilon) < 1:
        log.warning(
            "With cispo, epsilon_high caps a token's ratio itself, as in TRL. Set it above 1, such as 5."
        )


def _require_same_settings_and_code(run: Run, settings: GrpoSettings, code: UserCode, model: str) -> None:
    advantage = code.advantage_function and code.advantage_function.function
    labels = {"reward": code.rewards.labels, "advantage_function": advantage and advantage.label}
    if code.agent:
        labels[code.agent.option] = code.agent.label
    run.require_settings(settings, model=model, **labels, **code.tools.labels)
    run.require_same(reward=code.rewards.labels)
    fingerprints = {
        "reward_fingerprint": code.rewards.fingerprint,
        "tools_fingerprint": code.tools.fingerprint,
        "agent_fingerprint": code.agent and code.agent.fingerprint,
        "advantage_function_fingerprint": advantage and hashlib.sha256(advantage.code).hexdigest(),
    }
    run.require_same(fingerprints if settings.allow_changed_reward else (), **fingerprints)


def _trial(runner: EpisodeRunner, prompt: Prompt, options: RolloutOptions) -> dict[str, str]:
    """What a dry run shows of one prompt, which it samples and rewards."""
    with runner.policy.world.interrupts, runner.policy.sampling():
        groups = runner.policy.world.own(lambda: runner.run([prompt], options).groups)
    if not groups:
        return {"A trial completion": f"none, because {prompt.location} was skipped"}
    first = groups[0].trajectories[0]
    shown = runner.policy.tokenizer.decode(first.episodes[0].prompt_ids)
    facts = {
        f"The first prompt as the model sees it ({prompt.location})": shown,
        "A trial completion": transcript(first.transcript.messages) if first.transcript else first.text,
        "Its rewards": ", ".join(f"{name} {number(value)}" for name, value in first.rewards.items())
        or "none",
    }
    if runner.task.rules.reads_calls:
        share = turn_metrics(groups[0].trajectories)["tool_error_share"]
        facts["Tool errors"] = "no tool was called" if share is None else f"{share:.0%} of the trial's calls"
    return facts
