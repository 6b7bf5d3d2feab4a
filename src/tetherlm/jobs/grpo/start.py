"""From `grpo`'s settings to a job that is ready for its first step, or to a dry run."""

import hashlib
import logging
import math

from transformers import PreTrainedTokenizerBase

from tetherlm.episodes.groups import exchange_metrics
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.episodes.runner import EpisodeRunner, Round
from tetherlm.errors import InputError
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.jobs.grpo.collecting import Collector
from tetherlm.jobs.grpo.job import GrpoJob
from tetherlm.jobs.grpo.metrics import Health
from tetherlm.jobs.opening import open_for_training, open_for_use
from tetherlm.jobs.task import Task
from tetherlm.jobs.training import (
    checked_settings,
    copy_of_start,
    make_learner,
    opened_run,
    plan_memory,
    refuse_to_replace,
    sharded,
    steps_for,
    train,
)
from tetherlm.jobs.user_code import UserCode
from tetherlm.memory.costs import forward_token_bytes
from tetherlm.memory.plan import Workload
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.prompt_set import PromptSet
from tetherlm.report.conversations import transcript
from tetherlm.report.wording import number
from tetherlm.rewards.reward_set import RewardSet
from tetherlm.rollout.engine import Engines
from tetherlm.settings import K3_REWARD_WARNING, GrpoSettings
from tetherlm.trainer.resolve_model import model_source, reference_source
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
    source = model_source(given, tokenizer)
    settings = given.with_defaults(learning_rate=1e-5 if given.lora_r or source.is_adapter else 1e-6)
    with opened_run("grpo", settings, source, progress) as run:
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
        rollouts = steps_for(
            settings, settings.num_train_epochs, math.ceil(len(prompts) / settings.prompts_per_step)
        )
        total_steps = settings.max_steps or rollouts * settings.num_iterations

        code.judge.prepare(str(run.world.device))
        copies_start = settings.beta > 0 and settings.reference is None
        step_prompts = min(settings.prompts_per_step, len(prompts))
        workload = task.workload(step_prompts, settings.num_generations, copies_start, run.world.size)
        reference, reference_token = _other_reference(run, settings, source, workload, task.longest_episode)
        trainable = open_for_training(run, source, settings, workload, task.longest_episode)
        engines = Engines(trainable.model)
        planner = plan_memory(run, trainable, workload, settings.memory, engines.release, reference_token)
        player, sampling = task.player(engines, planner), task.sampling()
        if settings.dry_run:
            return _dry_run(
                player, code.judge, prompts, Round((settings.seed, "trial"), 2, sampling), total_steps
            )
        if earlier := run.earlier_result(total_steps):
            return earlier

        reference = copy_of_start(run, trainable) if copies_start else reference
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
            make_learner(run, trainable, planner, settings, total_steps, reference),
            Evaluation(held_out, player, code.judge, reference, run.world, run.progress, settings.pass_reward)
            if held_out
            else None,
            Health(trainable.model.dtype, has_rewards=bool(code.judge.names)),
        )
        return train(run, job, source, trainable, settings, described, callback, task.end_ids)


def _other_reference(
    run: Run, settings: GrpoSettings, source: ModelSource, workload: Workload, longest: int
) -> tuple[LanguageModel | None, int]:
    """The model that `reference` names, if any, and what a token costs in it."""
    if settings.reference is None:
        run.require_same(reference_fingerprint=None)
        return None, 0
    other = reference_source(settings.reference, source, settings.trust_remote_code, longest)
    refuse_to_replace(settings, other.folders, "its reference")
    if settings.reference is settings.model and not isinstance(settings.model, str):
        raise InputError("reference is the very model that is trained. Drop it: the start is the default.")
    run.progress("Loading the reference")
    scoring = workload._replace(samples=False)
    model = open_for_use(run.stack, other, settings, run.world.device, scoring, longest, compiling=False)
    run.require_same(reference_fingerprint=other.fingerprint(model.module))
    run.require_same_where_stored(other.identity("reference"))
    token = forward_token_bytes(model, scoring)
    return sharded(
        run, model, {}, takes_weights=True
    ) if settings.shard and run.world.size > 1 else model, token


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
        **code.tool_set.labels,
    }
    described = checked_settings(run, given, settings, model=model, **labels)
    run.require_same(reward=code.judge.labels)
    fingerprints = {
        "reward_fingerprint": code.judge.fingerprint,
        "tools_fingerprint": code.tool_set.fingerprint,
        "advantage_function_fingerprint": advantage and hashlib.sha256(advantage.code).hexdigest(),
    }
    run.require_same(fingerprints if settings.allow_changed_reward else (), **fingerprints)
    return described


def _dry_run(
    player: EpisodeRunner, judge: RewardSet, prompts: PromptSet, trial: Round, total_steps: int
) -> DryRun:
    first, codec = next(iter(prompts)), player.rules.codec
    with player.playing([first], trial) as played:
        [group], _ = reward_groups(judge, codec, [first], played, trial, TrainerState(0, total_steps))
    one, rewards = group.played[0], group.rewards[0].by_function
    facts = {
        "Prompts": f"{len(prompts):,}, the longest of {player.planner.workload.prompt_length:,} tokens",
        "Steps": f"{total_steps:,}",
        "Path": str(player.engines.model.route),
        "Memory": str(player.planner),
        f"The first prompt as the model sees it ({first.location})": codec.tokenizer.decode(
            one.episode.prompt_ids
        ),
        "A trial completion": transcript(one.exchange.messages) if one.exchange else one.text,
        "Its rewards": ", ".join(f"{name} {number(value)}" for name, value in rewards.items()) or "none",
    }
    if player.rules.reads_calls:
        share = exchange_metrics(group.played)["tool_error_share"]
        facts["Tool errors"] = "no tool was called" if share is None else f"{share:.0%} of the trial's calls"
    return DryRun(facts)
