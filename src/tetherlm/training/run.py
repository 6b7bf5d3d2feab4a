"""A job's run: its processes, its folder, and what must stay the same when it resumes."""

import logging
import platform
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from importlib.metadata import version

import tetherlm
from tetherlm.distributed.world import World, join_world
from tetherlm.errors import InputError
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import Progress, no_progress
from tetherlm.runs.folder import Kind, RunFolder
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import RunOptions
from tetherlm.trainer.loading import ModelSpec
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.identity import described, fixed_on_resume
from tetherlm.training.inputs import refuse_to_replace_inputs, refuse_to_replace_model

log = logging.getLogger(__name__)

_MOST_WARNINGS = 50


class Run:
    """`identity` is what may not change on resume. `stack` closes what a job opens, when the run ends."""

    def __init__(
        self, world: World, folder: RunFolder, settings: RunOptions, stack: ExitStack, progress: Progress
    ) -> None:
        self.world, self.folder, self.settings, self.stack = world, folder, settings, stack
        self.progress = progress if world.rank == 0 else no_progress
        self._stored = stored = folder.record or {}
        self.identity = {"causal_class": stored.get("identity", {}).get("causal_class", False)}
        # The fingerprints of what decides a held-out figure, which may change on resume.
        self.scoring: dict[str, object] = {}
        self.described_settings: dict[str, object] = {}
        first = world.gather(lambda: stored.get("started") or datetime.now().isoformat(timespec="seconds"))
        # A chat template that prints the date gets this one, so that the prompts stay the same.
        self.started = datetime.fromisoformat(first[0])
        self.warnings: list[str] = list(stored.get("warnings", []))
        stack.enter_context(_collecting_warnings(self.warnings))

    def require_settings(self, resolved: RunOptions, **labels: object) -> None:
        """Refuses settings that differ from the stored run's. `labels` stand for Python objects."""
        given, self.settings = self.settings, resolved
        self.described_settings = {name: described(name, value) for name, value in resolved} | labels
        fixed = {name: self.described_settings[name] for name in fixed_on_resume(resolved)}
        # A run from before a setting existed has that setting's default, however it is resolved now.
        defaults = {name: type(resolved).model_fields[name].default for name in fixed}
        defaults |= {name: fixed[name] for name in fixed if getattr(given, name) == defaults[name]}
        self.identity |= fixed
        self.folder.refuse_changes(fixed, defaults)

    def require_same(self, accepted: Collection[str] = (), **identity: object) -> None:
        """Refuses what differs from the stored run's, unless its change is `accepted`."""
        self.identity |= identity
        self.folder.refuse_changes({name: value for name, value in identity.items() if name not in accepted})

    def open_trainer(self, spec: ModelSpec) -> Trainer:
        """With the starting model. It is refused if the stored run started from another."""
        if spec.reference:
            refuse_to_replace_model(self.settings, spec.reference, "the model that it is compared with")
        self.progress("Loading the model")
        spec = spec._replace(
            in_place=not self.settings.dry_run,
            causal_class=self.identity["causal_class"],
            stored_plan=self._stored.get("plan"),
        )
        trainer = self.stack.enter_context(Trainer.for_job(spec, self.settings))
        self.require_same((), **trainer.identity)
        return trainer

    def earlier_result(self, total_steps: int) -> RunResult | None:
        """The result, if this run has finished already."""
        record = self.folder.record or {}
        if record.get("status") != "finished":
            return None
        self.refuse_fewer_steps(record["total_steps"], total_steps)
        result = RunResult(self.folder.path, **record["result"])
        if record["total_steps"] < total_steps or not result.model_dir.exists():
            return None
        log.info("The run in %s has finished. To start it again, pass --overwrite.", self.folder.path)
        return result

    def refuse_fewer_steps(self, done: int, total_steps: int) -> None:
        if done > total_steps:
            raise InputError(
                f"The run in {self.folder.path} has taken {done} steps, more than the {total_steps} "
                "now asked for. Raise --max-steps, or start again with --overwrite."
            )


def dry_run(trainer: Trainer, total_steps: int, data: dict[str, str], shown: dict[str, str]) -> DryRun:
    plan = {"Steps": f"{total_steps:,}", "Path": str(trainer.model.route), "Memory": str(trainer.planner)}
    return DryRun(data | plan | shown)


@contextmanager
def open_run(
    kind: Kind, settings: RunOptions, source: ModelSource | None, progress: Progress
) -> Iterator[Run]:
    """`source` is the starting model, unless that is new."""
    refuse_to_replace_inputs(settings)
    if source:
        refuse_to_replace_model(settings, source, "the model that it starts from")
    with ExitStack() as stack:
        world = stack.enter_context(join_world(settings.device))
        read_only = settings.dry_run or world.rank > 0
        folder = world.own(
            lambda: stack.enter_context(
                RunFolder(settings.output_dir, kind, overwrite=settings.overwrite, read_only=read_only)
            )
        )
        if len(set(world.gather(lambda: (folder.record or {}).get("id")))) > 1:
            raise InputError(
                f"{settings.output_dir} differs between machines. Put it on a disk that all share."
            )
        yield Run(world, folder, settings, stack, progress)


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
    return {"tetherlm": tetherlm.__version__, "python": platform.python_version(), **libraries}


@contextmanager
def _collecting_warnings(warnings: list[str]) -> Iterator[None]:
    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if len(warnings) < _MOST_WARNINGS and record.getMessage() not in warnings:
                warnings.append(record.getMessage())

    logger, collector = logging.getLogger("tetherlm"), Collector(logging.WARNING)
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
