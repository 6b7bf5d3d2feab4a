"""What every training job does with its settings: check them against the stored run, and hand them down."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

import torch

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.jobs.opening import Trainable
from tetherlm.memory.plan import Plan, Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.saving import SideFiles
from tetherlm.progress import Callback, Progress
from tetherlm.readers.addresses import redact
from tetherlm.settings import RunOptions
from tetherlm.training.job import Job
from tetherlm.training.learner import Learner
from tetherlm.training.loop import Loop
from tetherlm.training.optimizer import Adam, Optimizer, Schedule
from tetherlm.training.recorder import Recorder, Recording
from tetherlm.training.result import RunResult
from tetherlm.training.run import Kind, Run, open_run

# Fingerprints of their content stand in for these, so that files may move.
_COMPARED_BY_CONTENT = ("model", "prompts", "corpus", "reward", "chat_template_path")
_MOST_PROMPTS_SHOWN = 100


@contextmanager
def opened_run(kind: Kind, settings: RunOptions, progress: Progress) -> Iterator[Run]:
    folder = expand_home(settings.output_dir)
    if isinstance(settings.model, str) and expand_home(settings.model).resolve().is_relative_to(
        folder.resolve() / "model"
    ):
        raise InputError(
            f"The run would replace {settings.model}, the model that it starts from. "
            "Choose another --output-dir."
        )
    with open_run(
        kind, settings.output_dir, settings.device, settings.overwrite, settings.dry_run, progress
    ) as run:
        yield run


def checked_settings(run: Run, given: RunOptions, resolved: RunOptions, **named: object) -> dict[str, object]:
    """The settings as run.json shows them. Refuses those that differ from the stored run's."""
    described = {name: _described(name, value) for name, value in resolved} | named
    free = {*_COMPARED_BY_CONTENT, *["max_steps"] * (resolved.lr_scheduler_type == "constant")}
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


def plan_memory(
    run: Run,
    trainable: Trainable,
    workload: Workload,
    budget: int | None,
    release: Callable[[], None] = lambda: None,
) -> Planner:
    stored = (run.folder.record or {}).get("plan")
    return run.stack.enter_context(
        Planner(*trainable, workload, run.world, budget, Plan.from_stored(stored), release)
    )


def make_learner(
    run: Run,
    trainable: Trainable,
    planner: Planner,
    settings: RunOptions,
    total_steps: int,
    weight_decay: float = 0.0,
) -> Learner:
    assert settings.learning_rate is not None
    adam = Adam(settings.max_grad_norm, weight_decay)
    optimizer = run.stack.enter_context(
        closing(Optimizer(trainable.model.module, trainable.masters, run.world, adam))
    )
    schedule = Schedule(
        settings.learning_rate, settings.lr_scheduler_type, settings.warmup_steps, total_steps
    )
    return Learner(trainable.model, optimizer, schedule, planner, run.world)


def train(
    run: Run,
    job: Job,
    files: SideFiles,
    settings: RunOptions,
    described: Mapping[str, object],
    callback: Callback | None,
) -> RunResult:
    dtype = getattr(torch, settings.save_dtype)
    recording = Recording(described, files, dtype, settings.save_steps, settings.report_to)
    return Loop(run, job, Recorder(run, job.learner, recording), callback).train()


def _described(name: str, value: object) -> object:
    """A setting as run.json shows it: no passwords, and Python objects by their kind."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list) and all(isinstance(item, str | float) for item in value):
        is_data = name.endswith("prompts") and len(value) > _MOST_PROMPTS_SHOWN
        return "a list" if is_data else [_described(name, item) for item in value]
    return value if value is None or isinstance(value, int | float | dict) else f"a {type(value).__name__}"
