"""Reads a run's logs into a summary whose size does not grow with the run."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tetherlm.errors import InputError
from tetherlm.runs import record
from tetherlm.runs.logs import log_path, parse_row

LogRow = dict[str, Any]

MAX_POINTS = 300
_SAMPLE_LINES = 64
_TEXT_SAMPLES = 6
_LARGEST = 1e100  # Leaves room to square and sum.


class MetricPoint(NamedTuple):
    """A metric's mean and range over consecutive steps."""

    first_step: int
    last_step: int
    values: int
    mean: float
    low: float
    high: float

    @property
    def step(self) -> float:
        return (self.first_step + self.last_step) / 2


@dataclass
class RunHistory:
    name: str
    record: LogRow
    series: dict[str, list[MetricPoint]] = field(default_factory=dict)
    # The newest value of each metric, with its step.
    latest: dict[str, tuple[int, float]] = field(default_factory=dict)
    last_step: int = 0
    # Sampled held-out reward; `low` and `high` are its interval.
    held_out: list[MetricPoint] = field(default_factory=list)
    held_out_kl: list[MetricPoint] = field(default_factory=list)
    before: LogRow | None = None
    after: LogRow | None = None
    early_samples: list[LogRow] = field(default_factory=list)
    late_samples: list[LogRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> LogRow:
        return self.record.get("settings") or {}

    @property
    def reward_parts(self) -> list[str]:
        return [key for key in self.series if key.startswith("rewards/")]

    @property
    def is_supervised(self) -> bool:
        """Whether the run has a loss on given text, in place of rewards."""
        return self.record["kind"] in ("dpo", "pretrain", "sft")

    @property
    def is_distillation(self) -> bool:
        """Whether the run has no rewards, and learns only from the KL to its reference."""
        has_none = "reward" in self.settings and not self.settings["reward"] and not self.reward_parts
        return has_none or self.has_teacher

    @property
    def is_preference(self) -> bool:
        return self.record["kind"] == "dpo"

    @property
    def has_teacher(self) -> bool:
        """Whether its loss is the exact KL to a teacher, in nats per token."""
        return self.record["kind"] == "distill"

    def total(self, key: str) -> float:
        return sum(point.mean * point.values for point in self.series.get(key, ()))


def number_at(value: Any, *keys: str | int) -> float | None:
    """The number under these nested keys, or None if there is none."""
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value if type(value) in (int, float) and abs(value) < _LARGEST else None


def reward_interval(evaluation: LogRow | None, decoding: str) -> tuple[float, float] | None:
    low, high = (number_at(evaluation, decoding, "interval", end) for end in (0, 1))
    return None if low is None or high is None else (low, high)


def same_prompts(first: LogRow, second: LogRow) -> bool:
    """Whether two evaluations used the same prompts. Older ones have only a count and a few examples."""
    if first.get("prompts_fingerprint") and second.get("prompts_fingerprint"):
        return first["prompts_fingerprint"] == second["prompts_fingerprint"]
    examples = [[one.get("prompt") for one in row.get("examples") or ()] for row in (first, second)]
    return first.get("prompts") == second.get("prompts") and examples[0] == examples[1]


def comparable(before: LogRow, after: LogRow, run_record: LogRow) -> bool:
    """Whether two evaluations of a run had the same prompts, with no repair of its code between them."""
    is_repaired = before["step"] <= run_record.get("repaired_after", -1) < after["step"]
    return same_prompts(before, after) and not is_repaired


def read_runs(folders: Sequence[Path]) -> list[RunHistory]:
    if not folders:
        raise InputError("There is no run to report on. Give at least one output folder.")
    names = [Path(os.path.normpath(folder.absolute())).name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    try:
        runs = [_read_run(folder, name) for folder, name in zip(folders, names, strict=True)]
    except OSError as error:
        raise InputError(f"Could not read {error.filename or 'the run'}: {error.strerror}.") from None
    for run in runs:
        if run.record["kind"] != runs[0].record["kind"]:
            raise InputError(
                f"{runs[0].name} is a {runs[0].record['kind']} run and {run.name} is a {run.record['kind']} "
                "run, and their curves mean different things. Report on each kind separately."
            )
    return runs


def _read_run(folder: Path, name: str) -> RunHistory:
    stored = record.read(folder)
    if stored is None:
        problem = f"has no {record.NAME} from tetherlm" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Give the --output-dir of a training run.")
    run = RunHistory(name, stored)
    _read_metrics(run, log_path(folder, "metrics"))
    _read_evals(run, log_path(folder, "evals"))
    samples = log_path(folder, "samples")
    if run.is_supervised:
        run.late_samples = list(_evenly_spaced(_rows(samples, run), _count_lines(samples), _TEXT_SAMPLES))
    elif samples.exists():
        run.early_samples, run.late_samples = _first_and_last_rows(samples)
    return run


def _read_metrics(run: RunHistory, path: Path) -> None:
    lines = _count_lines(path)
    rows = islice(_rows(path, run), lines)  # The run may still be writing.
    series = defaultdict(list)
    while chunk := list(islice(rows, math.ceil(lines / MAX_POINTS))):
        run.last_step = chunk[-1]["step"]
        for key in sorted(set().union(*chunk)):
            valid = [r for r in chunk if type(r.get(key)) in (float, int) and abs(r[key]) < _LARGEST]
            if values := [row[key] for row in valid]:
                first, last = valid[0]["step"], valid[-1]["step"]
                mean = math.fsum(values) / len(values)
                series[key].append(MetricPoint(first, last, len(values), mean, min(values), max(values)))
                run.latest[key] = (last, values[-1])
    run.series = dict(series)


def _read_evals(run: RunHistory, path: Path) -> None:
    for row in _evenly_spaced(_rows(path, run), _count_lines(path), MAX_POINTS):
        if (reward := number_at(row, "sampled", "reward")) is not None:
            interval = reward_interval(row, "sampled") or (reward, reward)
            run.held_out.append(MetricPoint(row["step"], row["step"], 1, reward, *interval))
        if (kl := number_at(row, "kl")) is not None:
            run.held_out_kl.append(MetricPoint(row["step"], row["step"], 1, kl, kl, kl))
        # metrics.jsonl has the later ones, but no line for the starting model.
        for key in row if row["step"] == 0 else ():
            if key.startswith("held_out_") and (value := number_at(row, key)) is not None:
                run.series.setdefault(key, []).insert(0, MetricPoint(0, 0, 1, value, value, value))
        if run.before is None:
            run.before = row
        elif comparable(run.before, row, run.record):
            run.after = row
        else:
            changed = "reward or tools" if same_prompts(row, run.before) else "held-out prompts"
            run.notes.append(f"The {changed} changed by step {row['step']:,}: comparisons start there.")
            run.before, run.after = row, None


def _count_lines(path: Path) -> int:
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(1 << 20), b""))


def _rows(path: Path, run: RunHistory) -> Iterator[LogRow]:
    if not path.exists():
        return
    noted = False
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if row := parse_row(line):
                yield row
            elif line.endswith(b"\n") and not noted:  # An unended last line is still being written.
                noted = True
                run.notes.append(
                    f"{path.name} has unreadable lines, from line {number:,}. They are left out."
                )


def _evenly_spaced(rows: Iterable[LogRow], count: int, most: int) -> Iterator[LogRow]:
    """About `most` of the `count` rows, evenly spaced, the first and the last among them."""
    every = max(1, math.ceil((count - 1) / (most - 1)))
    skipped = None
    for index, row in enumerate(rows):
        skipped = row if index % every else None
        if skipped is None:
            yield row
    if skipped:
        yield skipped


def _first_and_last_rows(path: Path) -> tuple[list[LogRow], list[LogRow]]:
    """Rows from each end of a log that may be gigabytes long. No step is in both."""
    with path.open("rb") as file:
        head = list(islice(file, _SAMPLE_LINES))
        size, window = file.seek(0, os.SEEK_END), 1 << 16
        while True:
            start = file.seek(max(0, size - window))
            tail = list(file)[1 if start else 0 :]
            if not start or len(tail) >= _SAMPLE_LINES:
                break
            window *= 4
    early, late = ([row for line in lines if (row := parse_row(line))] for lines in (head, tail))
    if not early or not late:
        return early, late[-_SAMPLE_LINES:]
    middle = (early[0]["step"] + late[-1]["step"]) / 2
    return [r for r in early if r["step"] <= middle], [r for r in late[-_SAMPLE_LINES:] if r["step"] > middle]
