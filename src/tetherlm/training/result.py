"""What a run returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunResult:
    """`metrics` is the last line of metrics.jsonl; `before` and `after` are lines of evals.jsonl, if any."""

    output_dir: Path
    metrics: dict[str, Any] = field(default_factory=dict)
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None

    @property
    def model_dir(self) -> Path:
        return self.output_dir / "model"

    @property
    def report(self) -> Path:
        return self.output_dir / "report.html"

    def __repr__(self) -> str:
        return f"<RunResult of {self.metrics.get('step', 0):,} steps: {self.output_dir}>"


@dataclass(frozen=True)
class DryRun:
    """What a run would do, as labelled facts."""

    facts: dict[str, str]
