"""What the training loop asks of `grpo` and `pretrain`."""

from typing import Any, NamedTuple, Protocol

from tetherlm.memory.planner import Memory
from tetherlm.models.language_model import LanguageModel
from tetherlm.training.optimizer import Optimizer

Row = dict[str, Any]


class Step(NamedTuple):
    """A step's line of metrics, with `loss`; its samples; and the JSON that the next step starts from."""

    metrics: Row
    samples: list[Row]
    carry: Row


class Evaluated(NamedTuple):
    """A line of evals.jsonl, and what the step's metrics and samples gain."""

    row: Row
    metrics: Row
    samples: list[Row]


class Job(Protocol):
    """It keeps nothing from step to step but the carry, so a step that is cut short leaves no trace.

    Its long computations go through `World.gather`, which is where a signal or a failure ends them.
    """

    model: LanguageModel
    tokenizer: Any
    optimizer: Optimizer
    memory: Memory
    total_steps: int
    # Steps between evaluations, or None for none at all.
    eval_steps: int | None

    def gradient(self, done: int, carry: Row) -> Step: ...

    def evaluate(self, done: int) -> Evaluated: ...

    def summary(self, metrics: Row) -> str: ...
