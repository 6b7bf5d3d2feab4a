"""A run's output folder, as the training loops use it."""

import errno
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from tetherlm import files
from tetherlm.errors import InputError, RunError
from tetherlm.runs import changes, checkpoints, logs, model_folders, record
from tetherlm.runs.checkpoints import Checkpoint
from tetherlm.runs.strict_json import as_stored
from tetherlm.text import listed

__all__ = ["Checkpoint", "RunFolder"]

logger = logging.getLogger(__name__)

Kind = Literal["distill", "dpo", "grpo", "pretrain", "sft"]

REPORT = "report.html"
_LOCK = ".lock"
_LOGS = tuple(f"{name}.jsonl" for name in logs.NAMES)
# All that `overwrite` may delete. Anything else in a run's folder is the user's.
REPLACEABLE = (checkpoints.FOLDER, *model_folders.NAMES, REPORT, "tensorboard", "wandb", *_LOGS)
# A folder with only these in it counts as empty.
_INCIDENTAL = {_LOCK, files.partial(Path(record.NAME)).name, ".DS_Store", "lost+found"}
# The status while an old run's files are deleted: after a kill then, the folder holds no run.
_CLEARING = "clearing"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class RunFolder:
    """Opening locks the folder and reads it. Nothing in it changes until `start`.

    With `read_only` there is no lock, and the methods that write do nothing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        kind: Kind,
        *,
        overwrite: bool,
        read_only: bool = False,
    ) -> None:
        self._shown = files.expand_home(path)
        self.path = self._shown.absolute()  # A reward function may change the working directory.
        self.kind, self._overwrites = kind, overwrite
        self.read_only = read_only
        self._logs = logs.Logs(self.path)
        self._recovered = False
        self._lock = ExitStack()
        try:
            found = self._inspect()  # Before locking, so that not even a lock file enters a foreign folder.
            if not read_only:
                self._lock.enter_context(files.locked(self._shown, _LOCK, self._in_use))
                found = self._inspect()
        except OSError as error:
            self.close()
            if error.errno in _NO_SPACE:
                raise RunError(
                    f"Could not open {self._shown}: {error.strerror}. Free some space, and run it again."
                ) from error
            raise InputError(
                f"{self._shown} cannot be the output folder: {error.strerror}. Choose another --output-dir."
            ) from None
        except BaseException:
            self.close()
            raise
        self._must_clear = found is not None and (overwrite or found.get("status") == _CLEARING)
        self.record = None if self._must_clear or found is None else _stopped_if_no_result(found)
        if self._recovered and not self._must_clear and not read_only:
            logger.warning("%s is damaged. The copy in a checkpoint is used.", self._shown / record.NAME)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the folder. Rows that were never committed are dropped."""
        self._logs.close()
        self._lock.close()

    def refuse_changes(self, identity: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        """Raise an `InputError` if a key differs from the stored run's. `defaults` fill its gaps."""
        if self.record is None:
            return
        if "identity" not in self.record:
            raise InputError(
                f"{self._shown / record.NAME} is damaged: it no longer says which settings and data the run "
                "had. Restore it from a copy to resume, or start again with --overwrite."
            )
        changes.refuse_changes(
            self._shown, as_stored(dict(defaults or {})) | self.record["identity"], identity
        )

    def latest_checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that verifies. None means that the run has never saved one."""
        if self.record is None:
            return None
        with self._disk_errors("read the checkpoints"):
            checkpoint = checkpoints.latest(self.path)
        if checkpoint is None and (step := self.record.get("checkpoint_step")):
            raise RunError(
                f"The run in {self._shown} reached step {step}, but its checkpoints are gone. "
                f"Restore {checkpoints.FOLDER}/ from a copy, or start again with --overwrite."
            )
        return checkpoint

    def start(self, checkpoint: Checkpoint | None, /, **fields: Any) -> None:
        """Put the folder back as it was at `checkpoint` (or before step 1), and `update` its record."""
        if self.read_only:
            return
        with self._disk_errors("start the run"):
            if self._must_clear:
                self._clear()
            for leftover in list(self.path.glob(".*.partial")):
                if leftover.name.startswith(tuple(f".{name}." for name in REPLACEABLE)):
                    files.remove(leftover)
            model_folders.repair(self.path)
            checkpoints.clear_after(self.path, checkpoint.step if checkpoint else -1)
            self.record = {"kind": self.kind, "id": uuid.uuid4().hex} | (self.record or {})
            # The record comes before any log, since it is what marks the folder as ours.
            self.update(**fields, checkpoint_step=checkpoint.step if checkpoint else None)
            self._logs.rewind(
                checkpoint.log_marks if checkpoint else {}, checkpoint.step if checkpoint else 0
            )

    def update(self, /, **fields: Any) -> None:
        """Set these fields of run.json, and keep the others."""
        if self.read_only:
            return
        assert self.record is not None, "start() comes first"
        with self._disk_errors(f"write {record.NAME}"):
            self.record = record.write(self.path, {**self.record, **fields})

    def append(self, log: logs.LogName, rows: Iterable[Mapping[str, Any]]) -> None:
        """Hold rows, each with a `step`, until `commit_step`."""
        if not self.read_only:
            self._logs.append(log, rows)

    def commit_step(self) -> None:
        """Write the held rows. If that fails, the logs end at the last whole step and the rows stay held."""
        with self._disk_errors("write the logs"):
            self._logs.commit()

    def save_checkpoint(
        self, step: int, state: dict[str, Any], write: Callable[[Path], object], kept: int = 2
    ) -> None:
        """Save the JSON `state` and the files that `write` puts in the folder given to it.

        Held rows up to `step` are committed first. Resuming from here drops whatever is logged later.
        """
        if self.read_only:
            return
        with self._disk_errors(f"save the checkpoint of step {step}"):
            self._logs.commit(step)
            path = checkpoints.path_of(self.path, step)
            checkpoints.write(path, step, state, self._logs.marks(), self.record or {}, write)
            checkpoints.keep_newest(self.path, kept)
        self.update(checkpoint_step=step)

    @property
    def staging(self) -> Path:
        """Where every process may write its part of a checkpoint. The next start clears it."""
        return self.path / checkpoints.FOLDER / ".step-shards.partial"

    def save_model(
        self, write: Callable[[Path], object], name: Literal["model", "best"] = "model", card: str = ""
    ) -> None:
        """Replace that folder with the files that `write` puts in the one given to it. The user's stay."""
        if not self.read_only:
            with self._disk_errors("save the model"):
                model_folders.save(self.path / name, write, card)

    def _in_use(self, holder: str) -> str:
        return (
            f"{self._shown} is in use by another run ({holder}). "
            "Wait for it or stop it, or choose another --output-dir."
        )

    def _inspect(self) -> dict[str, Any] | None:
        """The record of the run that is here, or None if the folder is free. Anything else is refused."""
        try:
            names = sorted({item.name for item in self.path.iterdir()} - _INCIDENTAL)
        except FileNotFoundError:
            return None
        found = self._read_record()
        if found is None and names:
            raise InputError(
                f"{self._shown} holds files that are not a tetherlm run ({listed(names, 3)}), and those are "
                "never overwritten. Choose a new or empty --output-dir."
            )
        if found is not None and found.get("kind", self.kind) != self.kind:
            raise InputError(
                f"{self._shown} holds a {found['kind']} run, which {self.kind} never overwrites. "
                "Choose another --output-dir."
            )
        return found

    def _read_record(self) -> dict[str, Any] | None:
        """run.json, with any essentials that it has lost taken from a checkpoint."""
        found, damage = None, None
        try:
            found = record.read(self._shown)
        except record.DamagedRecordError as error:
            damage = error
        if found and (found.get("status") == _CLEARING or found.keys() >= set(record.ESSENTIAL)):
            return found
        if (self.path / record.NAME).exists() and (copy := checkpoints.copy_of_record(self.path)) is not None:
            self._recovered = "identity" in copy
            return copy | (found or {})
        if damage:
            raise damage
        return found

    def _clear(self) -> None:
        record.write(self.path, {"kind": self.kind, "status": _CLEARING})
        for name in REPLACEABLE:
            files.remove(self.path / name)
            files.remove(files.replaced(self.path / name))
        self._must_clear = False

    @contextmanager
    def _disk_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # safetensors and tokenizers raise errors of their own, with the system's code in the text.
            if isinstance(error, OSError):
                code, cause = error.errno, error.strerror or str(error)
            elif match := re.search(r"\(os error (\d+)\)", str(error)):
                code, cause = int(match[1]), os.strerror(int(match[1]))
            else:
                raise
            fix = "Free some space" if code in _NO_SPACE else "Put that right"
            step = (self.record or {}).get("checkpoint_step")
            outcome = f"to resume from step {step}" if step else "to start from the first step"
            if step and self._overwrites:
                outcome = f"without --overwrite {outcome}"
            raise RunError(
                f"Could not {action} in {self._shown}: {cause}. {fix}, or move the folder to another disk, "
                f"then run the same command {outcome}."
            ) from error


def _stopped_if_no_result(stored: dict[str, Any]) -> dict[str, Any]:
    """A finished run that has lost its result makes it again from its last checkpoint."""
    metrics = stored.get("result", {}).get("metrics")
    has_result = isinstance(metrics, dict) and metrics.get("step") is not None and "total_steps" in stored
    return stored | {"status": "stopped"} if stored.get("status") == "finished" and not has_result else stored
