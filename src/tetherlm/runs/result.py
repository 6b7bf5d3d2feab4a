"""What a run returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunResult:
    """`metrics` is the last line of metrics.jsonl; `before`, `after` and `best` are lines of evals.jsonl."""

    output_dir: Path
    metrics: dict[str, Any] = field(default_factory=dict)
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None
    best: dict[str, Any] | None = None

    @property
    def model_dir(self) -> Path:
        return self.output_dir / "model"

    @property
    def best_model_dir(self) -> Path | None:
        """With `eval_steps`, the model that did best on the held-out data."""
        return self.output_dir / "best" if self.best else None

    @property
    def report(self) -> Path:
        return self.output_dir / "report.html"

    def __repr__(self) -> str:
        return f"<RunResult of {self.metrics.get('step', 0):,} steps: {self.output_dir}>"


@dataclass(frozen=True)
class DryRun:
    """What a run would do, as labelled facts."""

    facts: dict[str, str]
