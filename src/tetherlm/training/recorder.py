"""How far a job has come, and keeping that in its folder: logs, checkpoints, and the last writes."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from tetherlm.distributed.devices import describe_device
from tetherlm.errors import RewardError
from tetherlm.memory import gauges
from tetherlm.report import write_report
from tetherlm.report.summaries import verdict
from tetherlm.runs.changes import changed_values
from tetherlm.runs.folder import Checkpoint
from tetherlm.runs.result import RunResult
from tetherlm.runs.trackers import Trackers
from tetherlm.trainer.saving import checkpoint_writer
from tetherlm.training.job import EvalResult, Job, Row, StepResult
from tetherlm.training.run import Run, versions
from tetherlm.training.saved_models import SavedModels

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300
# A report reads the whole log, which would soon cost more than frequent checkpoints do.
_SECONDS_BETWEEN_REPORTS = 30
_USERS_CODE = ("reward_fingerprint", "tools_fingerprint", "agent_fingerprint")


class _State(NamedTuple):
    """A checkpoint's JSON. `unlogged` holds the rows of a step that was taken, but not yet evaluated."""

    job_state: Row
    unlogged: Row | None
    result: Row

    def stored(self) -> Row:
        return {"carry": self.job_state, "unlogged": self.unlogged, "result": self.result}

    @classmethod
    def from_stored(cls, stored: Row) -> "_State":
        return cls(stored["carry"], stored["unlogged"], stored["result"])


class Recorder:
    """Nothing in the folder changes until `start`."""

    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._world, self._folder, self._settings = run, run.world, run.folder, run.settings
        self._trainer, self._total_steps = job.trainer, job.schedule.total_steps
        self._models = SavedModels(run, job.trainer)
        self.done, self._state, self._finished = 0, _State({}, None, {}), False

    def start(self) -> None:
        """Loads the newest checkpoint into the trainer, and puts the folder back as it was then."""
        run, world, folder = self._run, self._world, self._folder
        checkpoint = world.gather(lambda: None if world.rank else folder.latest_checkpoint())[0]
        self._checkpoint = checkpoint
        if checkpoint:
            run.refuse_fewer_steps(checkpoint.step, self._total_steps)
            self._load(checkpoint)
            self.done, self._state = checkpoint.step, _State.from_stored(checkpoint.state)
            log.info("Resuming after step %d of %d.", self.done, self._total_steps)
        world.require_same(run.identity)
        world.everywhere(partial(self._start, checkpoint))
        self._models.read_best()
        self._saved_step, self._saved_state = self.done, self._state
        self._saved_at, self._reported_at = time.monotonic(), -math.inf

    def rescore_best(self, evaluate: Callable[[int], EvalResult]) -> None:
        """If the held-out data or the reward has changed, best/ needs a new figure to compete with."""
        scoring, stored = self._run.scoring, (self._folder.record or {}).get("scoring")
        if self._models.best and self._world.gather(lambda: scoring != stored)[0]:
            if self._checkpoint:
                self._models.score_best_again(evaluate)
                self._load(self._checkpoint)
            else:  # The steps that made it were not saved, so they are taken again.
                self._models.forget_best()
        self._world.everywhere(partial(self._update, scoring=scoring))

    @property
    def job_state(self) -> Row:
        return self._state.job_state

    @property
    def metrics(self) -> Row:
        """Of the last step that was logged."""
        return self._state.result.get("metrics", {})

    @property
    def has_unlogged_step(self) -> bool:
        return self._state.unlogged is not None

    @property
    def is_evaluated(self) -> bool:
        return self._state.result.get("after", {}).get("step") == self.done

    def note_step(self, step: StepResult) -> None:
        self.done += 1
        unlogged = {"metrics": {"step": self.done, **step.metrics}, "samples": step.samples}
        self._state = _State(step.state, unlogged, self._state.result)

    def log(self, evaluated: EvalResult) -> None:
        """Writes the evaluation, and with it the step that was noted, if there is one."""
        folder, (job_state, unlogged, result) = self._folder, self._state
        row = {"step": self.done, **evaluated.row}
        if evaluated.row:
            self._models.keep_if_best(row, result)
        if unlogged:
            result = result | {"metrics": unlogged["metrics"] | evaluated.metrics}
            folder.append("metrics", [result["metrics"]])
            folder.append("samples", unlogged["samples"])
        folder.append("samples", evaluated.samples)
        if evaluated.row:
            result = result | {"after" if self.done else "before": row}
            folder.append("evals", [row])
        self._state = _State(job_state, None, result)
        self._world.everywhere(folder.commit_step)
        if unlogged:
            self._trackers.log(self.metrics)

    def save_is_due(self) -> bool:
        if every := self._settings.save_steps:
            return self.done % every == 0
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        self._save_checkpoint()
        self._world.everywhere(self._update)
        if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._write_report()
            self._reported_at = time.monotonic()

    def finish(self) -> RunResult:
        self._save_checkpoint()  # So that a later command can raise max_steps.
        self._models.save_final(self.done, self._state.result)
        result = self._state.result | ({"best": self._models.best} if self._models.best else {})
        self._world.everywhere(partial(self._end, status="finished", result=result))
        self._finished = True
        if not self._folder.read_only:
            with suppress(Exception):  # The report has then failed too, and a warning has said why.
                log.info("%s", verdict(self._folder.path))
        return RunResult(self._folder.path, **result)

    def stop(self, error: BaseException) -> str:
        """Saves what can be saved, without hiding `error`. Returns how to go on."""
        if self._finished:
            return "The run had finished, and its model is saved."
        writes: list[Callable[[], None]] = [partial(self._end, status="stopped")]
        if self._world.in_step_after(error):
            # They wait for the last write together, since torchrun ends the job when one process exits.
            writes = [self._save_checkpoint, partial(self._world.everywhere, writes[0])]
        for write in writes:
            try:
                write()
            except Exception as second:
                if str(second) != str(error):
                    log.warning("While stopping: %s", second)
        return self._how_to_go_on(error)

    def _how_to_go_on(self, error: BaseException) -> str:
        command = "The same command" + ", without --overwrite," * self._settings.overwrite
        advice = (
            f"The run is saved up to step {self._saved_step}. {command} goes on from there."
            if self._saved_step
            else "No step was saved. The same command starts again."
        )
        if isinstance(error, RewardError):
            advice += " After a repair of your code, add --allow-changed-reward."
        return advice

    def _save_checkpoint(self) -> None:
        # An update that failed part of the way leaves weights that belong to no step.
        if self.done and self._state is not self._saved_state and self._trainer.optimizer.steps == self.done:
            card = self._models.card(self.done, self._state.result)
            write = checkpoint_writer(self._trainer, self._models.side_files, self._folder.staging, card)
            state, kept = self._state.stored(), self._settings.save_total_limit
            self._world.everywhere(partial(self._folder.save_checkpoint, self.done, state, write, kept))
            self._saved_step, self._saved_state, self._saved_at = self.done, self._state, time.monotonic()

    def _load(self, checkpoint: Checkpoint) -> None:
        # Machines may mount the folder at different paths.
        files = self._folder.path.joinpath(*checkpoint.path.parts[-2:])
        self._world.everywhere(partial(self._trainer.optimizer.load, files, checkpoint.step))

    def _start(self, checkpoint: Checkpoint | None) -> None:
        run, trainer, processes = self._run, self._trainer, self._world.size
        device = describe_device(self._world.device) + f", {processes} processes" * (processes > 1)
        precision = str(trainer.model.dtype).removeprefix("torch.")
        log.info("%s; %s; memory planned: %s.", device, precision, trainer.planner.brief())
        changed = changed_values((self._folder.record or {}).get("identity", run.identity), run.identity)
        is_repaired = checkpoint and not changed.keys().isdisjoint(_USERS_CODE)
        self._folder.start(
            checkpoint,
            **({"repaired_after": self.done} if is_repaired else {}),
            status="running",
            total_steps=self._total_steps,
            result=None,
            settings=run.described_settings,
            identity=run.identity,
            started=run.started.isoformat(),
            versions=versions(),
            device=device,
            **self._measured(),
        )
        first_step = self.done + (not self.has_unlogged_step)
        trackers = Trackers(self._settings.report_to, self._folder, run.described_settings, first_step)
        self._trackers = run.stack.enter_context(closing(trackers))

    def _end(self, **fields: object) -> None:
        self._update(**fields)
        self._write_report()

    def _write_report(self) -> None:
        if self._folder.read_only:
            return
        try:
            write_report([self._folder.path])
        except Exception as error:  # No page is worth a run.
            log.warning("The report was not refreshed: %s", error)

    def _update(self, **fields: object) -> None:
        self._folder.update(**fields, **self._measured())

    def _measured(self) -> Row:
        trainer = self._trainer
        peak = max(gauges.peak(trainer.model.device), (self._folder.record or {}).get("peak_memory", 0))
        return {
            "path": str(trainer.model.route),
            "plan": trainer.planner.record(),
            "peak_memory": peak,
            "warnings": self._run.warnings,
        }
