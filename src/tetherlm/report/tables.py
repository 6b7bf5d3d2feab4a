"""The page's tables: held-out results, time and memory, samples and settings."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tetherlm.report.formatting import MISSING, conversation, duration, number, percent, setting
from tetherlm.report.history import LogRow, RunHistory, number_at, reward_interval, same_prompts
from tetherlm.text import size_text

_SHOWN_SAMPLES = 4
_SHOWN_EXAMPLES = 8
_PHASES = {"rollout_seconds": "sampling", "reward_seconds": "rewards", "update_seconds": "scoring and update"}
# These differ between any two runs, and change no result.
_NOT_COMPARED = ("output_dir", "overwrite")


class TableCell(NamedTuple):
    value: str
    interval: str

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


class BarSegment(NamedTuple):
    label: str
    amount: str
    share: float


def held_out_rows(evaluations: Sequence[LogRow]) -> list[tuple[str, list[TableCell]]]:
    """One row for each metric, with a cell for each evaluation."""
    metrics: list[tuple[str, tuple[str, ...], Callable[[float | None], str]]] = [
        ("Reward, sampled", ("sampled", "reward"), number),
        ("Reward, greedy", ("greedy", "reward"), number),
    ]
    parts = _keys((row.get("sampled") or {}).get("rewards") for row in evaluations)
    if all((row.get("sampled") or {}).get("rewards") == {} for row in evaluations):
        metrics.clear()  # With no reward functions, the reward is always 0.
    if len(parts) > 1:
        metrics += [(f"Reward: {name}", ("sampled", "rewards", name), number) for name in parts]
    metrics += [
        (f"pass@{k}", ("pass_at_k", k), percent) for k in _keys(row.get("pass_at_k") for row in evaluations)
    ]
    metrics += [
        ("Length, tokens", ("sampled", "completion_length"), number),
        ("Cut off", ("sampled", "truncated_share"), percent),
        ("Turns", ("sampled", "turns"), number),
        ("Segments", ("sampled", "segments"), number),
        ("Forked", ("sampled", "forked_share"), percent),
        ("Tool calls", ("sampled", "tool_calls"), number),
        ("Tool errors", ("sampled", "tool_error_share"), percent),
        ("KL, nats per completion", ("kl",), number),
        (
            "KL, nats per token" if any("kl" in row for row in evaluations) else "Loss",
            ("held_out_loss",),
            number,
        ),
        ("Accuracy", ("held_out_accuracy",), percent),
        ("Margin", ("held_out_margin",), number),
    ]
    if any(number_at(row, "sampled", "unscored_share") for row in evaluations):
        metrics.append(("Unscored", ("sampled", "unscored_share"), percent))
    return [
        (label, [TableCell(show(number_at(row, *keys)), _interval(row, keys)) for row in evaluations])
        for label, keys, show in metrics
        if any(number_at(row, *keys) is not None for row in evaluations)
    ]


def held_out_sets(runs: Sequence[RunHistory]) -> list[list[int]]:
    """The indices of the runs that were evaluated, in one list for each set of held-out prompts."""
    evaluated = {index: run.before for index, run in enumerate(runs) if run.before}
    sets: list[list[int]] = []
    for index, evaluation in evaluated.items():
        alike = (one for one in sets if all(same_prompts(evaluated[other], evaluation) for other in one))
        if found := next(alike, None):
            found.append(index)
        else:
            sets.append([index])
    return sets


def time_breakdown(run: RunHistory) -> list[BarSegment]:
    amounts = {label: run.total(key) for key, label in _PHASES.items() if key in run.series}
    amounts["other" if amounts else "training steps"] = run.total("seconds") - sum(amounts.values())
    return _segments(amounts, duration)


def memory_breakdown(run: RunHistory) -> list[BarSegment]:
    parts = (run.record.get("plan") or {}).get("parts") or {}
    return _segments(
        {name.replace("_", " "): number_at(value) or 0 for name, value in parts.items()}, size_text
    )


def memory_figures(run: RunHistory) -> list[tuple[str, str]]:
    places = {
        "measured peak": ("peak_memory",),
        "planned": ("plan", "estimate"),
        "budget": ("plan", "budget"),
    }
    return [
        (label, size_text(count)) for label, keys in places.items() if (count := number_at(run.record, *keys))
    ]


def plan_settings(run: RunHistory) -> LogRow:
    plan = run.record.get("plan") or {}
    return {name: value for name, value in plan.items() if name not in ("budget", "estimate", "parts")}


def before_and_after(run: RunHistory) -> list[tuple[LogRow, LogRow]]:
    """Held-out examples before and after, paired by prompt."""
    if not run.before or not run.after:
        return []
    before = {_prompt_key(example): example for example in reversed(run.before.get("examples") or ())}
    after = _first_per_prompt(run.after.get("examples") or ())
    pairs = [(before[_prompt_key(example)], example) for example in after if _prompt_key(example) in before]
    return pairs[:_SHOWN_EXAMPLES]


def training_samples(run: RunHistory) -> list[tuple[str, list[LogRow]]]:
    early, late = _first_per_prompt(run.early_samples), _first_per_prompt(reversed(run.late_samples))
    groups = [("Early in training", early[:_SHOWN_SAMPLES]), ("Late in training", late[:_SHOWN_SAMPLES])]
    return [(title, rows) for title, rows in groups if rows]


def differing_settings(runs: Sequence[RunHistory]) -> list[tuple[str, list[str]]]:
    """Settings that differ, and data or code that differs under the same name."""
    rows = []
    for name in _keys(run.settings for run in runs):
        values = [run.settings.get(name) for run in runs]
        if name not in _NOT_COMPARED and any(value != values[0] for value in values):
            rows.append((name, [setting(value) for value in values]))
    identities = [run.record.get("identity") or {} for run in runs]
    for key in _keys(identities):
        name, values = key.removesuffix("_fingerprint"), [str(each.get(key)) for each in identities]
        if name != key and name not in dict(rows) and len(set(values)) > 1:
            versions = list(dict.fromkeys(values))
            rows.append((f"content of {name}", [f"version {versions.index(value) + 1}" for value in values]))
    if len(sets := held_out_sets(runs)) > 1:
        names = {index: f"set {rank}" for rank, indices in enumerate(sets, 1) for index in indices}
        rows.append(("held-out prompts", [names.get(index, MISSING) for index in range(len(runs))]))
    return rows


def _keys(mappings: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings if isinstance(mapping, dict) for key in mapping))


def _interval(row: LogRow, keys: tuple[str, ...]) -> str:
    interval = reward_interval(row, keys[0]) if keys[1:] == ("reward",) else None
    return " to ".join(map(number, interval or ()))


def _segments(amounts: dict[str, float], show: Callable[[float], str]) -> list[BarSegment]:
    total = sum(amount for amount in amounts.values() if amount > 0)
    return [
        BarSegment(name, show(each), each / total) for name, each in amounts.items() if each > total * 1e-6
    ]


def _prompt_key(row: LogRow) -> tuple[str, str]:
    return str(row.get("row")), conversation(row.get("prompt"))


def _first_per_prompt(rows: Iterable[LogRow]) -> list[LogRow]:
    first: dict[tuple[str, str], LogRow] = {}
    for row in rows:
        first.setdefault(_prompt_key(row), row)
    return list(first.values())
