"""What `grpo` and `pretrain` do around their steps: join the other processes, and open the folder."""

import logging
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch

import tetherlm
from tetherlm.distributed.world import World, join_world
from tetherlm.errors import InputError
from tetherlm.memory.costs import Demand
from tetherlm.memory.planner import Memory
from tetherlm.models.loading import Trainable
from tetherlm.progress import Progress, no_progress
from tetherlm.readers.addresses import redact
from tetherlm.runs.folder import RunFolder
from tetherlm.training.result import RunResult

log = logging.getLogger(__name__)

# Fingerprints of their content stand in for these, so that files may move.
_COMPARED_BY_CONTENT = ("model", "prompts", "corpus", "reward")
_MOST_WARNINGS = 50
_MOST_PROMPTS_SHOWN = 100


class Run:
    """`stack` closes what a job opens, when the run ends."""

    def __init__(
        self, settings: Any, world: World, folder: RunFolder, stack: ExitStack, progress: Progress
    ) -> None:
        self.settings, self.world, self.folder, self.stack = settings, world, folder, stack
        self.progress = progress if world.rank == 0 else no_progress
        self.identity: dict[str, Any] = {}
        self.warnings: list[str] = list((folder.record or {}).get("warnings", []))
        stack.enter_context(_collecting_warnings(self.warnings))

    def settle(self, settings: Any, **named: Any) -> None:
        """Takes the resolved settings, and refuses those that differ from the stored run's."""
        given, self.settings = self.settings, settings
        self.described = {name: _described(name, value) for name, value in settings} | named
        fixed = [name for name, _ in settings if not settings.trait(name, "resumable")]
        free = {*_COMPARED_BY_CONTENT, *["max_steps"] * (settings.lr_scheduler_type == "constant")}
        identity = {name: self.described[name] for name in fixed if name not in free}
        # A run from before a setting existed has that setting's default, however this release resolves it.
        defaults = {name: type(settings).model_fields[name].default for name in identity}
        defaults |= {name: identity[name] for name in identity if getattr(given, name) == defaults[name]}
        self.identity |= identity
        self.folder.refuse_changes(identity, defaults)

    def require_same(self, **identity: Any) -> None:
        self.identity |= identity
        self.folder.refuse_changes(identity)

    def require_same_in_all_processes(self) -> None:
        """A script can give each process its own data, or a model with its own random weights."""
        first, *others = self.world.gather(lambda: self.identity)
        if differing := [name for name in first if any(other.get(name) != first[name] for other in others)]:
            names = ", ".join(name.removesuffix("_fingerprint") for name in differing)
            raise InputError(
                f"The processes of this job differ in: {names}. Give each the same settings, model and whole "
                "data set; tetherlm shares out the work."
            )

    def earlier_result(self, total_steps: int) -> RunResult | None:
        """The result, if this run has finished already."""
        record = self.folder.record or {}
        if record.get("status") != "finished":
            return None
        self.refuse_fewer_steps(record["total_steps"], total_steps)
        result = RunResult(self.folder.path, **record["result"])
        if record["total_steps"] < total_steps or not result.model_dir.exists():
            return None
        log.info("The run in %s has finished. To start it again, pass --overwrite.", self.settings.output_dir)
        return result

    def refuse_fewer_steps(self, done: int, total_steps: int) -> None:
        if done > total_steps:
            raise InputError(
                f"The run in {self.settings.output_dir} has taken {done} steps, more than the {total_steps} "
                "now asked for. Raise --max-steps, or start again with --overwrite."
            )

    def plan_memory(self, trainable: Trainable, demand: Demand) -> Memory:
        stored = (self.folder.record or {}).get("plan")
        memory = Memory(trainable.model, trainable.masters, demand, self.world, self.settings.memory, stored)
        return self.stack.enter_context(memory)

    def everywhere(self, work: Callable[[], object]) -> None:
        """Does `work`, such as a write that only the first process makes, so that a failure stops them all.

        A signal waits until it is done.
        """
        self.world.gather(lambda: work() and None, interruptible=False)


@contextmanager
def open_run(kind: Literal["grpo", "pretrain"], settings: Any, progress: Progress) -> Iterator[Run]:
    _refuse_model_inside(settings.model, Path(settings.output_dir).expanduser())
    with ExitStack() as stack, torch.enable_grad():
        world, folders = stack.enter_context(join_world(settings.device)), []

        def open_folder() -> None:
            read_only = settings.dry_run or world.rank > 0
            folder = RunFolder(settings.output_dir, kind, overwrite=settings.overwrite, read_only=read_only)
            folders.append(stack.enter_context(closing(folder)))

        world.gather(open_folder)
        if len(set(world.gather(lambda: (folders[0].record or {}).get("id")))) > 1:
            raise InputError(
                f"{settings.output_dir} differs between machines. Put it on a disk that all share."
            )
        yield Run(settings, world, folders[0], stack, progress)


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
    return {"tetherlm": tetherlm.__version__, "python": platform.python_version(), **libraries}


def _refuse_model_inside(model: Any, folder: Path) -> None:
    if isinstance(model, str) and Path(model).expanduser().resolve().is_relative_to(
        folder.resolve() / "model"
    ):
        raise InputError(
            f"The run would replace {model}, the model that it starts from. Choose another --output-dir."
        )


def _described(name: str, value: Any) -> Any:
    """A setting as run.json shows it: no passwords, and Python objects by their kind."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list) and all(isinstance(item, str | float) for item in value):
        is_data = name.endswith("prompts") and len(value) > _MOST_PROMPTS_SHOWN
        return "a list" if is_data else [_described(name, item) for item in value]
    return value if value is None or isinstance(value, int | float | dict) else f"a {type(value).__name__}"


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
