"""Which charts the page has, and which curves go in each."""

from collections.abc import Sequence
from statistics import fmean

from tetherlm.report.charts import Chart, Curve, chart
from tetherlm.report.history import MetricPoint, RunHistory

_PATH_POINTS = 20
_MAX_REWARD_CHARTS = 12
_GRADIENT = ("grad_norm", "Gradient norm", "before clipping")
_RATE = ("learning_rate", "Learning rate", "as scheduled")
_SECONDS = ("seconds", "Step time", "seconds")
_KL = ("kl", "KL to the reference", "nats per completion")
_DPO_LEAD = [
    ("accuracy", "Accuracy", "pairs whose chosen reply has the higher reward"),
    ("margin", "Margin", "the chosen reply's reward less the rejected one's"),
]
_DPO_MAIN = [
    ("loss", "Loss", "per pair"),
    ("chosen_reward", "Chosen reward", "beta × the log-ratio to the reference"),
    ("rejected_reward", "Rejected reward", "beta × the log-ratio to the reference"),
]
# With no rewards, these would be flat or would repeat the KL.
_NEED_REWARDS = ("no_signal_share", "reward_std", "objective")
_GRPO_MAIN = [
    _KL,
    ("tool_error_share", "Tool errors", "calls that ended in an error"),
    ("tool_calls", "Tool calls", "in an episode"),
    ("turns", "Turns", "in an episode"),
    ("forked_share", "Forked", "episodes whose agent rewrote its history"),
    ("completion_length", "Completion length", "tokens"),
    ("entropy", "Entropy", "nats per token"),
    _GRADIENT,
    ("truncated_share", "Cut off", "completions that hit the length limit"),
    ("no_signal_share", "No signal", "groups whose rewards all tie"),
]
_GRPO_MORE = [
    ("objective", "Objective", "reward − beta × KL"),
    ("objective_spread", "Objective's spread", "within groups; 0 at the optimum"),
    ("reward_std", "Reward's spread", "standard deviation"),
    ("segments", "Segments", "in an agent's episode"),
    ("beta", "Beta", "the KL's weight"),
    ("clip_share", "Clipped", "tokens outside the trust region"),
    ("sampler_gap", "Sampler gap", "sampler's against trainer's log-probs"),
    _RATE,
    _SECONDS,
]
_GRPO_LOSS = ("loss", "Loss", "not a measure of progress")


def panels(runs: Sequence[RunHistory]) -> dict[str, list[Chart]]:
    """Charts in three groups: `lead` are large, `main` are small, and `more` are folded away."""
    if runs[0].is_preference:
        lead, main = ([_with_held_out(runs, *panel) for panel in group] for group in (_DPO_LEAD, _DPO_MAIN))
        more = [_metric(runs, *panel) for panel in (_GRADIENT, _RATE, _SECONDS)]
    elif runs[0].is_supervised:
        lead = [_with_held_out(runs, "loss", "Loss", "nats per token")]
        main, more = [_metric(runs, *panel) for panel in (_GRADIENT, _RATE, _SECONDS)], []
    elif all(run.is_distillation for run in runs):
        title = "KL to the teacher" if runs[0].has_teacher else _KL[1]
        lead = [_with_held_out(runs, "loss", title, "nats per token")] if runs[0].has_teacher else []
        lead.append(_with_held_out(runs, "kl", title, _KL[2], [run.held_out_kl for run in runs]))
        main, more = (
            [_metric(runs, *panel) for panel in group if panel != _KL and panel[0] not in _NEED_REWARDS]
            for group in (_GRPO_MAIN, _GRPO_MORE)
        )
    else:
        paths = [_reward_against_kl(run, colour) for colour, run in enumerate(runs)]
        lead = [
            _with_held_out(runs, "reward", "Reward", "before the KL penalty", [run.held_out for run in runs]),
            chart("Reward against KL", "higher and further left is better", paths, x_label="KL, nats"),
        ]
        parts = list(dict.fromkeys(key for run in runs for key in run.reward_parts))
        main = [_metric(runs, *panel) for panel in _GRPO_MAIN]
        more = [_metric(runs, *panel) for panel in (*_GRPO_MORE, _GRPO_LOSS)]
        for index, key in enumerate(parts if len(parts) > 1 else ()):
            group = main if index < _MAX_REWARD_CHARTS else more
            group.append(_metric(runs, key, f"Reward: {key.removeprefix('rewards/')}", "before its weight"))
    groups = {"lead": lead, "main": main, "more": more}
    return {name: [each for each in charts if each] for name, charts in groups.items()}


def _metric(runs: Sequence[RunHistory], key: str, title: str, note: str) -> Chart | None:
    curves = [Curve(run.name, colour, run.series.get(key, [])) for colour, run in enumerate(runs)]
    return chart(title, note, curves, share=key.endswith("_share"), log=key in ("grad_norm", "seconds"))


def _with_held_out(
    runs: Sequence[RunHistory],
    key: str,
    title: str,
    note: str,
    held_out: list[list[MetricPoint]] | None = None,
) -> Chart | None:
    alone, held_out = len(runs) == 1, held_out or [run.series.get(f"held_out_{key}", []) for run in runs]
    curves = [Curve("training", colour, run.series.get(key, [])) for colour, run in enumerate(runs)]
    curves += [Curve("held out", 1 if alone else i, points, sparse=True) for i, points in enumerate(held_out)]
    return chart(title, note, curves, share=key == "accuracy")


def _reward_against_kl(run: RunHistory, colour: int) -> Curve:
    """The run's path, averaged over consecutive steps: single steps are too noisy in both directions."""
    kl_at = {point.last_step: point.mean for point in run.series.get("kl", ())}
    rewards = [point for point in run.series.get("reward", ()) if point.last_step in kl_at]
    count = min(_PATH_POINTS, len(rewards))
    points, kls = [], []
    for index in range(count):
        chunk = rewards[index * len(rewards) // count : (index + 1) * len(rewards) // count]
        mean = fmean(point.mean for point in chunk)
        points.append(MetricPoint(chunk[0].first_step, chunk[-1].last_step, len(chunk), mean, mean, mean))
        kls.append(fmean(kl_at[point.last_step] for point in chunk))
    return Curve(run.name, colour, points, sparse=True, x_values=kls)
