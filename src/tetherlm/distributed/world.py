"""The processes of one job, as torchrun starts them. With one process, nothing is exchanged."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.interrupts import Interrupts
from tetherlm.errors import InputError, Interrupted, RunError, TetherError
from tetherlm.text import first_line

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any])

# Gloo waits for the slowest process's work, and notices a dead one at once. NCCL may notice nothing, but is
# used only just after all have met.
_TIMEOUTS = {"gloo": timedelta(hours=2), "nccl": timedelta(minutes=10)}
_PIECE = 2**24
_SAME_DATA = "Give each the same settings, model and whole data set; tetherlm shares out the work."


class _Outcome(NamedTuple):
    value: Any = None
    error: TetherError | None = None
    signal: int | None = None
    # The sharded pass that this process is about to make, if its work is not done.
    turn: int | None = None


class World:
    """`host_group` carries objects and CPU tensors, and `device_group` the tensors on `device`."""

    # True while this process does its own part of something, such as calling a reward or a callback.
    is_working = False

    def __init__(
        self,
        device: torch.device,
        host_group: ProcessGroup | None = None,
        device_group: ProcessGroup | None = None,
    ) -> None:
        self.device, self.host_group, self.device_group = device, host_group, device_group
        self.rank: int = 0 if host_group is None else host_group.rank()
        self.size: int = 1 if host_group is None else host_group.size()
        self.interrupts = Interrupts()
        self._shared_error: BaseException | None = None
        self._idle_passes: list[Callable[[], None]] = []
        self._took_turn = False

    def share(self, items: S) -> S:
        """This process's stretch of `items`. It may be empty."""
        start, end = (-(-rank * len(items) // self.size) for rank in (self.rank, self.rank + 1))
        return items[start:end]  # type: ignore[return-value]

    def gather(self, work: Callable[[], T], *, interruptible: bool = True) -> list[T]:
        """Every process's result of `work`, by rank. If it fails or is interrupted in one, it is in all."""
        if World.is_working and self.size > 1:
            raise InputError("Under torchrun, a loss cannot call the trainer. Make that call beforehand.")
        error: BaseException | None = None
        self._took_turn = False
        was_working, World.is_working = World.is_working, True
        try:
            own = _Outcome(self.interrupts.allowed(work) if interruptible else work())
        except BaseException as raised:
            # After a failure inside a sharded pass, the others wait for a tensor and would not hear of it.
            if self.size == 1 or (self._took_turn and not isinstance(raised, TetherError)):
                raise
            error = raised
            told = raised if isinstance(raised, TetherError) else RunError(f"Process {self.rank}: {raised!r}")
            own = _Outcome(None, told, self.interrupts.received if interruptible else None)
        finally:
            World.is_working = was_working
        outcomes = self._exchange(own)
        if number := next((outcome.signal for outcome in outcomes if outcome.signal), None):
            self.fail_together(Interrupted(number))
        if error := error or next((outcome.error for outcome in outcomes if outcome.error), None):
            self.fail_together(error)
        return [outcome.value for outcome in outcomes]

    def own(self, work: Callable[[], T]) -> T:
        """As `gather`, but each result stays in its process."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def everywhere(self, work: Callable[[], object]) -> None:
        """Does `work`, such as a write, so that a failure stops every process. A signal waits for it."""
        self.gather(lambda: work() and None, interruptible=False)

    def require_same(self, identity: Mapping[str, object], fix: str = _SAME_DATA) -> None:
        """A script can give each process its own data, or a model with its own random weights."""
        first, *others = self.gather(lambda: identity)
        if differing := [name for name in first if any(other.get(name) != first[name] for other in others)]:
            names = ", ".join(name.removesuffix("_fingerprint") for name in differing)
            raise InputError(f"The processes of this job differ in: {names}. {fix}")

    def add_pass(self, idle: Callable[[], None]) -> int:
        """Adds a kind of sharded pass, which all processes make together. `idle` makes an empty one."""
        self._idle_passes.append(idle)
        return len(self._idle_passes) - 1

    def take_turn(self, kind: int) -> None:
        """Inside `gather`, waits until every process is ready for a pass of this kind. Signals then wait."""
        self.interrupts.hold()
        self._took_turn = True
        self._exchange(_Outcome(turn=kind))

    def end_turn(self) -> None:
        """The sharded pass is complete, so the other processes can hear of a failure again."""
        self._took_turn = False

    def _exchange(self, own: _Outcome) -> list[_Outcome]:
        """Makes idle passes for as long as others have real ones to make first."""
        outcomes = [own] * self.size
        while self.size > 1:
            with self.exchanging():
                distributed.all_gather_object(outcomes, own, self.host_group)
                turn = min((one.turn for one in outcomes if one.turn is not None), default=None)
                if turn is None or turn == own.turn:
                    break
                self._idle_passes[turn]()
        return outcomes

    def fail_together(self, error: BaseException) -> NoReturn:
        """Raises an error that every process raises at this same point."""
        self._shared_error = error
        raise error

    def in_step_after(self, error: BaseException) -> bool:
        """Whether the processes can still work together, to save a checkpoint."""
        return self.size == 1 or error is self._shared_error

    def add_up(self, values: Tensor) -> None:
        """Replaces the flat `values` with their sum over the processes."""
        for piece in values.split(_PIECE) if self.size > 1 else ():
            with self.exchanging():
                distributed.all_reduce(piece, group=self.device_group)

    def to_first(self, values: Tensor | None, like: Tensor, owner: int) -> Tensor | None:
        """The `values` that process `owner` holds, for process 0."""
        with self.exchanging():
            if owner and self.rank == owner and values is not None:
                distributed.send(values.cpu(), 0, self.host_group)
            elif owner and self.rank == 0:
                values = torch.empty_like(like, device="cpu")
                distributed.recv(values, owner, self.host_group)
        return values if self.rank == 0 else None

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Explains the errors of a call that needs the other processes."""
        try:
            yield
        except RuntimeError as error:
            if self.size == 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            raise RunError(
                f"Lost contact with another process of this job ({first_line(error)}). Its own output has "
                "the cause; if there is none, it was killed, perhaps for lack of memory."
            ) from error


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    """A job that a reward or a callback starts runs alone, since the other processes do not start it."""
    if ":" in device_name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(
            f"device (--device) is {device_name!r}, but each process needs a GPU of its own. Drop it, and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    with ExitStack() as stack:
        try:
            groups = _new_groups(device, stack) if not World.is_working and _connect() > 1 else []
        except (RuntimeError, ValueError) as error:
            raise RunError(
                f"Could not join the other processes of this job ({first_line(error)}). Start them all with "
                "torchrun and make this call in each, or unset WORLD_SIZE to run alone."
            ) from error
        yield World(device, *groups)


def _connect() -> int:
    """The number of processes. The default group lasts until exit, since a second one can meet stale keys."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=_TIMEOUTS["gloo"])
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def _new_groups(device: torch.device, stack: ExitStack) -> list[ProcessGroup]:
    """For the host and for the device. They are our own, whatever kind of default group a script has made."""
    groups = []
    for backend in ("gloo", "nccl") if device.type == "cuda" else ("gloo",):
        groups.append(distributed.new_group(backend=backend, timeout=_TIMEOUTS[backend]))
        stack.callback(distributed.destroy_process_group, groups[-1])
    # NCCL takes its buffers when it first connects, and the memory plan must see them.
    distributed.all_reduce(torch.zeros(1, device=device), group=groups[-1])
    return [groups[0], groups[-1]]
