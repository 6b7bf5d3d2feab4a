"""What every training job does with its settings: check them against the stored run, and hand them down."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import torch

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.jobs.opening import Trainable
from tetherlm.memory.plan import Plan, Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.layers import remove_our_forwards
from tetherlm.models.io.source import ModelSource
from tetherlm.ngram import NgramModel
from tetherlm.progress import Callback, Progress
from tetherlm.readers.addresses import redact
from tetherlm.runs.folder import REPLACEABLE
from tetherlm.settings import RunOptions, flag
from tetherlm.trainer.optimizer import Adam, Optimizer, Schedule
from tetherlm.training.job import Job
from tetherlm.training.learner import Learner
from tetherlm.training.loop import Loop
from tetherlm.training.recorder import Recorder, Recording
from tetherlm.training.result import RunResult
from tetherlm.training.run import Kind, Run, open_run

if TYPE_CHECKING:  # FSDP2 is slow to import.
    from tetherlm.trainer.sharded import ShardedModel

# Fingerprints of their content stand in for these, so that files may move.
_COMPARED_BY_CONTENT = ("model", "reference", "prompts", "examples", "corpus", "reward", "chat_template_path")
_READ_FROM_DISK = (*_COMPARED_BY_CONTENT, "eval_prompts", "eval_examples", "tokenizer")
_SPECS = ("reward", "tools", "environment_factory", "advantage_function")
_MOST_PROMPTS_SHOWN = 100


@contextmanager
def opened_run(
    kind: Kind, settings: RunOptions, source: ModelSource | None, progress: Progress
) -> Iterator[Run]:
    for name, value in settings:
        refuse_to_replace(settings, _paths_in(name, value), f"which is its {flag(name)}")
    if source:
        refuse_to_replace(settings, source.folders, "the model that it starts from")
    with open_run(
        kind, settings.output_dir, settings.device, settings.overwrite, settings.dry_run, progress
    ) as run:
        yield run


def _paths_in(name: str, value: object) -> list[str]:
    """What in a setting may name a file. A list of prompts or examples holds texts, not names."""
    if name not in (*_READ_FROM_DISK, *_SPECS):
        return []
    is_several = isinstance(value, list | tuple) and name in ("corpus", *_SPECS)
    values = value if isinstance(value, list | tuple) and is_several else [value]
    paths = [str(one) for one in values if isinstance(one, str | os.PathLike)]
    return [part for path in paths for part in path.split(":") if part] if name in _SPECS else paths


def refuse_to_replace(settings: RunOptions, inputs: Sequence[str], role: str) -> None:
    """A run deletes or replaces some of what is in its folder, so it must read nothing from there."""
    folder = expand_home(settings.output_dir).resolve()
    for name in inputs:
        path = expand_home(name)
        if os.path.exists(path) and any(path.resolve().is_relative_to(folder / own) for own in REPLACEABLE):  # noqa: PTH110
            raise InputError(f"The run would replace {name}, {role}. Choose another --output-dir.")


def checked_settings(run: Run, given: RunOptions, resolved: RunOptions, **named: object) -> dict[str, object]:
    """The settings as run.json shows them. Refuses those that differ from the stored run's."""
    described = {name: _described(name, value) for name, value in resolved} | named
    is_steady = resolved.lr_scheduler_type == "constant" and not resolved.warmup_ratio
    free = {*_COMPARED_BY_CONTENT, *["max_steps"] * is_steady}
    identity = {
        name: described[name]
        for name, _ in resolved
        if not resolved.trait(name, "resumable") and name not in free
    }
    # A run from before a setting existed has that setting's default, however this release resolves it.
    defaults = {name: type(resolved).model_fields[name].default for name in identity}
    defaults |= {name: identity[name] for name in identity if getattr(given, name) == defaults[name]}
    run.require_same_or_default(identity, defaults)
    return described


def steps_for(settings: RunOptions, epochs: float, steps_an_epoch: int) -> int:
    return settings.max_steps or max(1, math.ceil(round(epochs * steps_an_epoch, 6)))


def plan_memory(
    run: Run,
    trainable: Trainable,
    workload: Workload,
    budget: int | None,
    release: Callable[[], None] = lambda: None,
    reference_token: int = 0,
) -> Planner:
    stored = Plan.from_stored((run.folder.record or {}).get("plan"))
    model, masters, _, shards = trainable
    return run.stack.enter_context(
        Planner(model, masters, workload, run.world, budget, stored, release, shards, reference_token)
    )


def copy_of_start(run: Run, trainable: Trainable) -> LanguageModel:
    """For a reference. It must be made before the learner, and so before any checkpoint is loaded."""
    if trainable.shards:
        return sharded(run, trainable.model, {}, takes_weights=False)
    frozen = trainable.model.frozen_copy()
    run.stack.callback(remove_our_forwards, frozen.module)
    return frozen


def sharded(
    run: Run, whole: LanguageModel, masters: dict[str, torch.Tensor], takes_weights: bool
) -> "ShardedModel":
    from tetherlm.trainer.sharded import ShardedModel

    model = ShardedModel(whole, masters, run.world, takes_weights)
    run.stack.callback(remove_our_forwards, model.module)
    return model


def make_learner(
    run: Run,
    trainable: Trainable,
    planner: Planner,
    settings: RunOptions,
    total_steps: int,
    reference: LanguageModel | None = None,
) -> Learner:
    assert settings.learning_rate is not None
    whole, betas = trainable.model, (settings.adam_beta1, settings.adam_beta2)
    is_ngram = isinstance(whole.stock, NgramModel)
    adam = Adam(settings.max_grad_norm, settings.weight_decay, betas, settings.adam_epsilon, is_ngram)
    optimizer: Optimizer
    model = whole
    if trainable.shards:
        from tetherlm.trainer.sharded import ShardedOptimizer

        planner.release()
        model = sharded(run, whole, trainable.masters, takes_weights=True)
        optimizer = ShardedOptimizer(model, run.world, adam)
    else:
        optimizer = Optimizer(dict(whole.module.named_parameters()), trainable.masters, run.world, adam)
    run.stack.enter_context(closing(optimizer))
    warmup = settings.warmup_steps or math.ceil(round(settings.warmup_ratio * total_steps, 6))
    schedule = Schedule(settings.learning_rate, settings.lr_scheduler_type, warmup, total_steps)
    return Learner(model, optimizer, schedule, planner, run.world, reference)


def train(
    run: Run,
    job: Job,
    source: ModelSource,
    trainable: Trainable,
    settings: RunOptions,
    described: Mapping[str, object],
    callback: Callback | None,
    end_ids: tuple[int, ...] = (),
) -> RunResult:
    is_adapter = trainable.model.module is not trainable.model.stock
    recording = Recording(
        described,
        source.files_to_save(end_ids, is_adapter, settings.load_in_4bit),
        trainable.start,
        getattr(torch, settings.save_dtype),
        settings.save_steps,
        settings.save_total_limit,
        settings.eval_steps is not None,
        settings.report_to,
    )
    return Loop(run, job, Recorder(run, job.learner, recording), callback).train()


def _described(name: str, value: object) -> object:
    """A setting as run.json shows it: no passwords, and Python objects by their kind."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list) and all(isinstance(item, str | float) for item in value):
        is_data = name.endswith(("prompts", "examples")) and len(value) > _MOST_PROMPTS_SHOWN
        return "a list" if is_data else [_described(name, item) for item in value]
    return value if value is None or isinstance(value, int | float | dict) else f"a {type(value).__name__}"
