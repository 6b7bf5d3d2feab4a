"""The set-up that `grpo` and `distill` share: prompts, the user's code, and a model that plays episodes."""

import hashlib
from contextlib import closing

from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import turn_metrics
from tetherlm.episodes.user_code import UserCode
from tetherlm.files import expand_home
from tetherlm.jobs.migrations import columns_for
from tetherlm.prompts.batches import Batches
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.report.conversations import transcript
from tetherlm.report.formatting import number
from tetherlm.runs.result import DryRun
from tetherlm.settings import OnPolicyOptions
from tetherlm.trainer.loading import ModelSpec, ServerSpec
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.run import Run, dry_run

_FOR_VLLM = ".vllm-weights"


def require_same_settings_and_code(
    run: Run, settings: OnPolicyOptions, code: UserCode, **labels: object
) -> None:
    """`labels` stand for the settings that are Python objects."""
    advantage = code.advantage_function and code.advantage_function.function
    if code.agent:
        labels[code.agent.option] = code.agent.label
    run.require_settings(settings, **labels, **code.tools.labels)
    run.require_same(reward=code.rewards.labels)
    fingerprints = {
        "reward_fingerprint": code.rewards.fingerprint,
        "tools_fingerprint": code.tools.fingerprint,
        "agent_fingerprint": code.agent and code.agent.fingerprint,
        "advantage_function_fingerprint": advantage and hashlib.sha256(advantage.code).hexdigest(),
    }
    run.require_same(fingerprints if settings.allow_changed_reward else (), **fingerprints)
    run.scoring |= fingerprints


def load_prompt_sets(run: Run, settings: OnPolicyOptions, task: Task) -> tuple[Batches, PromptSet | None]:
    """The training prompts, and the held-out ones."""
    # As in TRL, an environment may supply every prompt.
    rows = [{"prompt": ""}] * settings.prompts_per_step if settings.prompts is None else settings.prompts
    with columns_for(run, task.chat, Columns) as columns:
        prompts = task.load(rows, run.stack, run.progress, columns)
        run.require_same(prompts_fingerprint=prompts.fingerprint)
    held_out = None
    if settings.eval_prompts is not None:
        held_out = task.load(settings.eval_prompts, run.stack, run.progress, columns)
        run.scoring["prompts_fingerprint"] = held_out.fingerprint
    return Batches(prompts, settings.prompts_per_step, settings.seed), held_out


def open_runner(
    run: Run, settings: OnPolicyOptions, task: Task, spec: ModelSpec
) -> tuple[Trainer, EpisodeRunner]:
    """Loads the model, and connects to the server if one samples for it."""
    if url := settings.vllm_server_base_url:
        output = expand_home(settings.output_dir).resolve()
        # A dry run must leave the output folder alone.
        folder = output.with_name(f".{output.name}{_FOR_VLLM}") if settings.dry_run else output / _FOR_VLLM
        server = ServerSpec(url, settings.vllm_server_timeout, folder)
        spec = spec._replace(server=server, workload=spec.workload._replace(samples=False))
    trainer = run.open_trainer(spec)
    return trainer, run.stack.enter_context(closing(EpisodeRunner(trainer, task)))


def dry_run_with_trial(trainer: Trainer, runner: EpisodeRunner, batches: Batches, total_steps: int) -> DryRun:
    """It samples and rewards one prompt."""
    longest = trainer.spec.workload.prompt_length
    data = {"Prompts": f"{len(batches.rows):,}, the longest of {longest:,} tokens"}
    options = RolloutOptions((batches.seed, "trial"), 2, runner.task.params, 0, total_steps)
    return dry_run(trainer, total_steps, data, _trial(runner, next(iter(batches.rows)), options))


def _trial(runner: EpisodeRunner, prompt: Prompt, options: RolloutOptions) -> dict[str, str]:
    with runner.policy.world.interrupts, runner.policy.sampling():
        groups = runner.policy.world.own(lambda: runner.run([prompt], options).groups)
    if not groups:
        return {"A trial completion": f"none, because {prompt.location} was skipped"}
    first = groups[0].trajectories[0]
    shown = runner.policy.tokenizer.decode(first.episodes[0].prompt_ids)
    facts = {
        f"The first prompt as the model sees it ({prompt.location})": shown,
        "A trial completion": transcript(first.transcript.messages) if first.transcript else first.text,
    }
    if first.rewards:
        facts["Its rewards"] = ", ".join(f"{name} {number(value)}" for name, value in first.rewards.items())
    if runner.task.rules.reads_calls:
        share = turn_metrics(groups[0].trajectories)["tool_error_share"]
        facts["Tool errors"] = "no tool was called" if share is None else f"{share:.0%} of the trial's calls"
    return facts
