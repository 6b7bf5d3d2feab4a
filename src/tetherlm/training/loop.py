"""The training loop that `grpo` and `pretrain` share."""

import time

import torch

from tetherlm.progress import Callback
from tetherlm.training.job import Evaluated, Job
from tetherlm.training.optimizer import learning_rate_at
from tetherlm.training.recorder import Journal
from tetherlm.training.result import RunResult
from tetherlm.training.run import Run


class Loop:
    """Making one resumes the run, if it has a checkpoint."""

    def __init__(self, run: Run, job: Job, callback: Callback | None) -> None:
        self._run, self._job = run, job
        self._callback = callback if run.world.rank == 0 else None
        self._journal = Journal(run, job)

    def train(self) -> RunResult:
        with self._run.world.interrupts as interrupts:
            try:
                self._take_steps()
                self._run.progress("Saving")
                result = self._journal.finish()
                interrupts.raise_if_received()  # So that a script does not go on to its next run.
            except BaseException as error:
                error.add_note(self._journal.stop(error))
                raise
        return result

    def _take_steps(self) -> None:
        journal = self._journal
        if journal.has_unlogged_step:
            self._record()
        elif not journal.done:
            self._evaluate_alone()
        while journal.done < self._job.total_steps:
            self._show_progress()
            self._step()
            self._record()
        self._show_progress()
        self._evaluate_alone()

    def _step(self) -> None:
        job, journal, started = self._job, self._journal, time.perf_counter()
        step = job.gradient(journal.done, journal.carry)
        norm = job.optimizer.finish_gradient(step.metrics["loss"])
        rate = learning_rate_at(self._run.settings, journal.done, job.total_steps)
        job.optimizer.step(rate)
        if job.model.device.type == "cuda":
            torch.cuda.synchronize()
        added = {"grad_norm": norm, "learning_rate": rate, "seconds": time.perf_counter() - started}
        journal.note_step(step._replace(metrics=step.metrics | added))

    def _record(self) -> None:
        """Evaluates if that is due, logs the step, calls back, and saves if that is due."""
        job, journal, every = self._job, self._journal, self._job.eval_steps
        is_last = journal.done == job.total_steps
        due = every is not None and (is_last or journal.done % every == 0)
        journal.log(job.evaluate(journal.done) if due else Evaluated({}, {}, []))
        if any(self._run.world.gather(self._call_back)) and not is_last:
            journal.save()

    def _call_back(self) -> bool:
        """Also tells whether a checkpoint is due, on which the processes must agree."""
        if self._callback:
            self._callback(dict(self._journal.metrics))
        return self._journal.save_is_due()

    def _evaluate_alone(self) -> None:
        """Before the first step, and at the end of a run that was shortened to the step it had reached."""
        if self._job.eval_steps is not None and not self._journal.is_evaluated:
            self._journal.log(self._job.evaluate(self._journal.done))

    def _show_progress(self) -> None:
        job, metrics = self._job, self._journal.metrics
        self._run.progress(
            "Training", self._journal.done, job.total_steps, job.summary(metrics) if metrics else ""
        )
