"""The training loop that every job shares."""

import time

from tetherlm.progress import Callback
from tetherlm.runs.result import RunResult
from tetherlm.training.job import EvalResult, Job
from tetherlm.training.recorder import Recorder
from tetherlm.training.run import Run


def train(run: Run, job: Job, callback: Callback | None) -> RunResult:
    """Takes the steps that the run has not yet taken."""
    return run.earlier_result(job.schedule.total_steps) or _Loop(run, job, callback).train()


class _Loop:
    def __init__(self, run: Run, job: Job, callback: Callback | None) -> None:
        self._run, self._job, self._recorder = run, job, Recorder(run, job)
        self._total_steps = job.schedule.total_steps
        self._callback = callback if run.world.rank == 0 else None

    def train(self) -> RunResult:
        self._recorder.start()
        with self._run.world.interrupts as interrupts:
            try:
                self._take_steps()
                self._run.progress("Saving")
                result = self._recorder.finish()
                interrupts.raise_if_received()  # So that a script does not go on to its next run.
            except BaseException as error:
                error.add_note(self._recorder.stop(error))
                raise
        return result

    def _take_steps(self) -> None:
        recorder = self._recorder
        if self._job.eval_steps is not None:
            recorder.rescore_best(self._job.evaluate)
        if recorder.has_unlogged_step:
            self._record()
        elif not recorder.done:
            self._evaluate_alone()
        while recorder.done < self._total_steps:
            self._show_progress()
            self._step()
            self._record()
        self._show_progress()
        self._evaluate_alone()

    def _step(self) -> None:
        started = time.perf_counter()
        step = self._job.step(self._recorder.done, self._recorder.job_state)
        self._recorder.note_step(
            step._replace(metrics=step.metrics | {"seconds": time.perf_counter() - started})
        )

    def _record(self) -> None:
        """Evaluates if that is due, logs the step, calls back, and saves if that is due."""
        job, recorder, every = self._job, self._recorder, self._job.eval_steps
        is_last = recorder.done == self._total_steps
        due = every is not None and (is_last or recorder.done % every == 0)
        recorder.log(job.evaluate(recorder.done) if due else EvalResult({}, {}, []))
        if any(self._run.world.gather(self._call_back)) and not is_last:
            recorder.save()

    def _call_back(self) -> bool:
        """Also tells whether a checkpoint is due, on which the processes must agree."""
        if self._callback:
            self._callback(dict(self._recorder.metrics))
        return self._recorder.save_is_due()

    def _evaluate_alone(self) -> None:
        """Before the first step, and at the end of a run that was shortened to the step it had reached."""
        if self._job.eval_steps is not None and not self._recorder.is_evaluated:
            self._recorder.log(self._job.evaluate(self._recorder.done))

    def _show_progress(self) -> None:
        job, metrics = self._job, self._recorder.metrics
        self._run.progress(
            "Training", self._recorder.done, self._total_steps, job.summary(metrics) if metrics else ""
        )
