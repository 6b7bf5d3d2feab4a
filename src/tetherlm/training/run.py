"""What a training job does around its steps: join the other processes, and open the folder."""

import logging
import platform
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from importlib.metadata import version
from typing import Literal

import torch

import tetherlm
from tetherlm.distributed.world import World, join_world
from tetherlm.errors import InputError
from tetherlm.progress import Progress, no_progress
from tetherlm.runs.folder import RunFolder
from tetherlm.training.result import RunResult

log = logging.getLogger(__name__)

Kind = Literal["grpo", "pretrain", "sft"]

_MOST_WARNINGS = 50


class Run:
    """`identity` is what may not change on resume. `stack` closes what a job opens, when the run ends."""

    def __init__(
        self, world: World, folder: RunFolder, overwrites: bool, stack: ExitStack, progress: Progress
    ) -> None:
        self.world, self.folder, self.overwrites, self.stack = world, folder, overwrites, stack
        self.progress = progress if world.rank == 0 else no_progress
        # That release loaded and adapted a few kinds of model otherwise, and its checkpoints need the same.
        stored = (folder.record or {}).get("identity")
        self.began_in_first_release: bool = stored is not None and stored.get("first_release", True)
        self.identity: dict[str, object] = {"first_release": self.began_in_first_release}
        first = world.gather(
            lambda: (folder.record or {}).get("started") or datetime.now().isoformat(timespec="seconds")
        )
        # A chat template that prints the date gets this one, so that the prompts stay the same.
        self.started = datetime.fromisoformat(first[0])
        self.warnings: list[str] = list((folder.record or {}).get("warnings", []))
        stack.enter_context(_collecting_warnings(self.warnings))

    def require_same(self, accepted: Collection[str] = (), **identity: object) -> None:
        """Refuses what differs from the stored run's, unless its change is `accepted`."""
        self.identity |= identity
        self.folder.refuse_changes({name: value for name, value in identity.items() if name not in accepted})

    def require_same_or_default(self, identity: Mapping[str, object], defaults: Mapping[str, object]) -> None:
        """`defaults` stand for what the stored run did not record."""
        self.identity |= identity
        self.folder.refuse_changes(identity, defaults)

    def require_same_where_stored(self, identity: Mapping[str, object]) -> None:
        """For what an earlier release did not record."""
        self.require_same_or_default(identity, identity if self.began_in_first_release else {})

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
        log.info("The run in %s has finished. To start it again, pass --overwrite.", self.folder.path)
        return result

    def refuse_fewer_steps(self, done: int, total_steps: int) -> None:
        if done > total_steps:
            raise InputError(
                f"The run in {self.folder.path} has taken {done} steps, more than the {total_steps} "
                "now asked for. Raise --max-steps, or start again with --overwrite."
            )

    def everywhere(self, work: Callable[[], object]) -> None:
        """Does `work`, such as a write that only the first process makes, so that a failure stops them all.

        A signal waits until it is done.
        """
        self.world.gather(lambda: work() and None, interruptible=False)


@contextmanager
def open_run(
    kind: Kind, output_dir: str, device: str, overwrite: bool, read_only: bool, progress: Progress
) -> Iterator[Run]:
    with ExitStack() as stack, torch.enable_grad():
        world, folders = stack.enter_context(join_world(device)), []

        def open_folder() -> None:
            folder = RunFolder(output_dir, kind, overwrite=overwrite, read_only=read_only or world.rank > 0)
            folders.append(stack.enter_context(closing(folder)))

        world.gather(open_folder)
        if len(set(world.gather(lambda: (folders[0].record or {}).get("id")))) > 1:
            raise InputError(f"{output_dir} differs between machines. Put it on a disk that all share.")
        yield Run(world, folders[0], overwrite, stack, progress)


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
