"""What the training loop asks of a job."""

from typing import Any, NamedTuple, Protocol

from tetherlm.training.learner import Learner

Row = dict[str, Any]


class Step(NamedTuple):
    """A step's line of metrics and its samples, and the JSON `state` that the next step starts from."""

    metrics: Row
    samples: list[Row]
    state: Row


class Evaluated(NamedTuple):
    """A line of evals.jsonl, and what the step's metrics and samples gain."""

    row: Row
    metrics: Row
    samples: list[Row]


class Job(Protocol):
    """It keeps nothing from step to step but `Step.state`, so a step that is cut short leaves no trace.

    Its long computations go through `World.gather`, which is where a signal or a failure ends them.
    """

    @property
    def learner(self) -> Learner: ...

    @property
    def eval_steps(self) -> int | None:
        """Steps between evaluations, or None for none at all."""

    def step(self, done: int, state: Row) -> Step:
        """Takes one step of the learner."""

    def evaluate(self, done: int) -> Evaluated: ...

    def summary(self, metrics: Row) -> str: ...
