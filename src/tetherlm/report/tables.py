"""The page's tables: held-out results, time and memory, samples and settings."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tetherlm.report.held_out import same_prompts
from tetherlm.report.history import Row, RunHistory, number_at
from tetherlm.report.wording import MISSING, conversation, duration, number, percent, setting
from tetherlm.text import size_text

_SHOWN_SAMPLES = 4
_SHOWN_EXAMPLES = 8
_PHASES = {"rollout_seconds": "sampling", "reward_seconds": "rewards", "update_seconds": "scoring and update"}
# These differ between any two runs, and change no result.
_NOT_COMPARED = ("output_dir", "overwrite")


class Cell(NamedTuple):
    value: str
    interval: str


class Slice(NamedTuple):
    label: str
    amount: str
    share: float


def held_out_rows(evaluations: Sequence[Row]) -> list[tuple[str, list[Cell]]]:
    """A row a measure, with a cell for each evaluation."""
    measures: list[tuple[str, tuple[str, ...], Callable[[float | None], str]]] = [
        ("Reward, sampled", ("sampled", "reward"), number),
        ("Reward, greedy", ("greedy", "reward"), number),
    ]
    parts = _keys((row.get("sampled") or {}).get("rewards") for row in evaluations)
    if all((row.get("sampled") or {}).get("rewards") == {} for row in evaluations):
        measures.clear()  # With no reward functions, the reward is always 0.
    if len(parts) > 1:
        measures += [(f"Reward: {name}", ("sampled", "rewards", name), number) for name in parts]
    measures += [
        (f"pass@{k}", ("pass_at_k", k), percent) for k in _keys(row.get("pass_at_k") for row in evaluations)
    ]
    measures += [
        ("Length, tokens", ("sampled", "completion_length"), number),
        ("Cut off", ("sampled", "truncated_share"), percent),
        ("Turns", ("sampled", "turns"), number),
        ("Tool calls", ("sampled", "tool_calls"), number),
        ("Tool errors", ("sampled", "tool_error_share"), percent),
        ("KL, nats a completion", ("kl",), number),
    ]
    if any(number_at(row, "sampled", "unscored_share") for row in evaluations):
        measures.append(("Unscored", ("sampled", "unscored_share"), percent))
    return [
        (label, [Cell(show(number_at(row, *keys)), _interval(row, keys)) for row in evaluations])
        for label, keys, show in measures
        if any(number_at(row, *keys) is not None for row in evaluations)
    ]


def held_out_sets(runs: Sequence[RunHistory]) -> list[list[int]]:
    """The places of the runs that were evaluated, in one list for each set of held-out prompts."""
    evaluated = {place: run.before for place, run in enumerate(runs) if run.before}
    sets: list[list[int]] = []
    for place, evaluation in evaluated.items():
        alike = (one for one in sets if all(same_prompts(evaluated[other], evaluation) for other in one))
        if found := next(alike, None):
            found.append(place)
        else:
            sets.append([place])
    return sets


def time_slices(run: RunHistory) -> list[Slice]:
    amounts = {label: run.total(key) for key, label in _PHASES.items() if key in run.series}
    amounts["other" if amounts else "training steps"] = run.total("seconds") - sum(amounts.values())
    return _slices(amounts, duration)


def memory_slices(run: RunHistory) -> list[Slice]:
    parts = (run.record.get("plan") or {}).get("parts") or {}
    return _slices(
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


def plan_knobs(run: RunHistory) -> Row:
    plan = run.record.get("plan") or {}
    return {name: value for name, value in plan.items() if name not in ("budget", "estimate", "parts")}


def answered_twice(run: RunHistory) -> list[tuple[Row, Row]]:
    """Held-out examples before and after, paired by prompt."""
    if not run.before or not run.after:
        return []
    before = {_prompt_key(example): example for example in reversed(run.before.get("examples") or ())}
    after = _one_a_prompt(run.after.get("examples") or ())
    pairs = [(before[_prompt_key(example)], example) for example in after if _prompt_key(example) in before]
    return pairs[:_SHOWN_EXAMPLES]


def training_samples(run: RunHistory) -> list[tuple[str, list[Row]]]:
    early, late = _one_a_prompt(run.early_samples), _one_a_prompt(reversed(run.late_samples))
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
        names = {place: f"set {index}" for index, places in enumerate(sets, 1) for place in places}
        rows.append(("held-out prompts", [names.get(place, MISSING) for place in range(len(runs))]))
    return rows


def _keys(mappings: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings if isinstance(mapping, dict) for key in mapping))


def _interval(row: Row, keys: tuple[str, ...]) -> str:
    low, high = (number_at(row, keys[0], "interval", end) for end in (0, 1))
    return f"{number(low)} to {number(high)}" if keys[1:] == ("reward",) and low is not None else ""


def _slices(amounts: dict[str, float], show: Callable[[float], str]) -> list[Slice]:
    total = sum(amount for amount in amounts.values() if amount > 0)
    return [Slice(name, show(each), each / total) for name, each in amounts.items() if each > total * 1e-6]


def _prompt_key(row: Row) -> tuple[str, str]:
    return str(row.get("row")), conversation(row.get("prompt"))


def _one_a_prompt(rows: Iterable[Row]) -> list[Row]:
    first: dict[tuple[str, str], Row] = {}
    for row in rows:
        first.setdefault(_prompt_key(row), row)
    return list(first.values())
