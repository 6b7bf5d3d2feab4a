"""What the training loop asks of a job."""

from typing import Any, NamedTuple, Protocol

from tetherlm.trainer.trainer import Trainer
from tetherlm.training.schedule import Schedule

Row = dict[str, Any]


class StepResult(NamedTuple):
    """A step's line of metrics and its samples, and the JSON `state` that the next step starts from."""

    metrics: Row
    samples: list[Row]
    state: Row


class EvalResult(NamedTuple):
    """A line of evals.jsonl, and what the step's metrics and samples gain."""

    row: Row
    metrics: Row
    samples: list[Row]


class Job(Protocol):
    """It keeps nothing from step to step but `StepResult.state`, so a step that is cut short leaves no trace.

    Its long computations go through the trainer or `World.gather`, where a signal or a failure ends them.
    """

    trainer: Trainer
    schedule: Schedule
    # Steps between evaluations, or None for none at all.
    eval_steps: int | None

    def step(self, done: int, state: Row) -> StepResult:
        """Takes the optimizer step that follows `done` steps."""

    def evaluate(self, done: int) -> EvalResult: ...

    def summary(self, metrics: Row) -> str:
        """For the progress bar."""
