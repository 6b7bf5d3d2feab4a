"""Sums up a run in words: its outcome, and whether it is learning, overfitting or gaming its reward."""

import math
from dataclasses import dataclass, field
from typing import Literal

from tetherlm.report.formatting import number, percent, steps
from tetherlm.report.history import RunHistory, number_at
from tetherlm.report.reward_hacking import degeneration_signs, hacking_signs
from tetherlm.report.trends import Change, held_out_change, late_mean, trend

_MANY_TOOL_ERRORS = 0.2
_MOVED_NATS = 1
# A held-out loss or KL is measured on the same rows each time, so it has no interval.
_CLEAR_FALL = 0.1
_ON_NO_CHANGE = "Try more steps, or a higher --learning-rate."
_ON_FALLING_REWARD = "Try a lower --learning-rate, or a higher --beta."


@dataclass(frozen=True)
class Diagnosis:
    question: str
    level: Literal["good", "unsure", "warn", "bad"]
    answer: str
    reasons: list[str] = field(default_factory=list)


def outcome(run: RunHistory) -> str:
    if not run.last_step:
        return "No step has finished yet."
    if run.is_preference:
        return _preference_outcome(run)
    if run.is_supervised:
        return _supervised_outcome(run)
    if run.has_teacher:
        return _teacher_outcome(run)
    if run.is_distillation:
        return _distillation_outcome(run)
    if (held_out := held_out_change(run)) and run.before and run.after:
        taken = steps(run.after["step"] - run.before["step"])
        return f"Held-out reward {held_out} in {taken}{_at_kl(number_at(run.after, 'kl'))}."
    if training := trend(run, "reward"):
        cost = _at_kl(kl.after if (kl := trend(run, "kl")) else None)
        return f"Training reward {training} in {steps(run.last_step)}{cost}."
    if "reward" in run.latest:
        return f"Training reward is {number(run.latest['reward'][1])} after {steps(run.last_step)}."
    return f"No completion was scored in {steps(run.last_step)}."


def best_model(run: RunHistory) -> str | None:
    best = (run.record.get("result") or {}).get("best")
    if (step := number_at(best, "step")) is None:
        return None
    if run.is_supervised:
        measure, value = "loss", number_at(best, "held_out_loss")
    elif run.has_teacher:
        measure, value = "KL per token", number_at(best, "held_out_loss")
    elif run.is_distillation:
        measure, value = "KL", number_at(best, "kl")
    else:
        measure, value = "reward", number_at(best, "sampled", "reward")
    figure = "" if value is None else f", with a held-out {measure} of {number(value)}"
    return f"The best model is that of step {step:,}{figure}. It is kept in best/."


def advice_on_ties(pass_rate: float | None) -> str:
    """For groups whose rewards tie, by the mean of the reward that says whether a completion passes."""
    if pass_rate is not None and 0.9 <= pass_rate <= 1:
        return "Almost every completion passes, so try harder prompts."
    if pass_rate is not None and 0 <= pass_rate <= 0.1:
        return "Almost every completion fails, so try easier prompts, or a reward with partial credit."
    return "Try a reward that tells more completions apart, or more --num-generations."


def _at_kl(kl: float | None) -> str:
    return "" if kl is None else f", at a KL of {number(kl)} nats per completion"


def diagnoses(run: RunHistory) -> list[Diagnosis]:
    if not run.last_step:
        return []
    if run.is_supervised:
        return [_learning_by(run, "loss", "held_out_loss", "loss"), _overfitting(run)]
    if run.is_distillation:
        measure = ("loss", "held_out_loss", "KL per token") if run.has_teacher else ("kl", "kl", "KL")
        learning = _learning_by(run, *measure)
        health = _from_signs(run, "Is the text degenerating?", list(degeneration_signs(run)), "kl")
    else:
        learning = _learning(run)
        health = _from_signs(run, "Is the reward being gamed?", hacking_signs(run), "reward")
    uses_tools = (
        run.total("tool_calls")
        or run.total("tool_error_share")
        or run.settings.get("tools")
        or run.settings.get("mcp_config")
    )
    if "forked_share" in run.series:  # An agent runs its own tools, so their errors are unknown.
        return [learning, health, _forking(run)]
    return [learning, health, _tool_use(run)] if uses_tools else [learning, health]


def _learning(run: RunHistory) -> Diagnosis:
    question = "Is it learning?"
    held_out, training = held_out_change(run), trend(run, "reward")
    greedy = held_out_change(run, "greedy")
    reasons = [
        f"{name} {change}{_noise_remark(change)}."
        for name, change in [
            ("From early steps to late ones, training reward", training),
            ("Held-out reward", held_out),
            ("With greedy decoding it", greedy),
        ]
        if change
    ]
    if held_out and held_out.rose and greedy and greedy.margin is not None and not greedy.rose:
        reasons.append("So it may be giving its likeliest reply more often, not finding better ones.")
    if (no_signal := trend(run, "no_signal_share")) and no_signal.after > 0.5:
        reasons.append(f"Recently, {percent(no_signal.after)} of groups tie, so the reward teaches little.")
    if not run.before:
        reasons.append("There are no held-out prompts (--eval-prompts) to confirm it.")
    if held_out and held_out.rose:
        return Diagnosis(question, "good", "Yes, also on held-out prompts", reasons)
    if held_out and held_out.fell:
        return Diagnosis(question, "bad", "No: held-out reward fell", [*reasons, _ON_FALLING_REWARD])
    if training and training.rose:
        return Diagnosis(question, "warn" if held_out else "good", "On the training prompts, yes", reasons)
    if training and training.fell:
        return Diagnosis(question, "bad", "No: training reward fell", [*reasons, _ON_FALLING_REWARD])
    enough_data = any(change and change.margin is not None for change in (held_out, training))
    reasons.append(_what_to_try(run, enough_data))
    return Diagnosis(question, "unsure", "No clear change" if enough_data else "Too early to tell", reasons)


def _what_to_try(run: RunHistory, enough_data: bool) -> str:
    if late_mean(run, "tool_error_share") == 1:
        return "Every tool call fails, so mend that first."
    if (late_mean(run, "no_signal_share") or 0) > 0.5:
        name = run.settings.get("pass_reward")
        return advice_on_ties(late_mean(run, f"rewards/{name}" if name else next(iter(run.reward_parts), "")))
    if not enough_data:
        return "Try more steps."
    if (late_mean(run, "kl") or 0) > _MOVED_NATS:
        return "The model moved, but to no gain. Try a lower --beta, or more --prompts-per-step."
    return _ON_NO_CHANGE


def _noise_remark(change: Change) -> str:
    is_noise = change.margin is not None and not (change.rose or change.fell)
    return ", which is within the noise" if is_noise else ""


def _from_signs(run: RunHistory, question: str, found: list[str], metric: str) -> Diagnosis:
    if found:
        answer = f"{len(found)} sign{'s' if len(found) > 1 else ''} to check in the samples"
        return Diagnosis(question, "warn", answer, found)
    training = trend(run, metric)
    if training is None or training.margin is None:
        return Diagnosis(question, "unsure", "Too early to tell")
    reasons = [
        f"{name} {change}{unit}."
        for name, key, unit in [("Length", "completion_length", " tokens"), ("Entropy", "entropy", "")]
        if (change := trend(run, key))
    ]
    reasons.append("Numbers cannot rule it out: read the samples too.")
    return Diagnosis(question, "good", "None of the usual signs", reasons)


def _tool_use(run: RunHistory) -> Diagnosis:
    question = "Do its tool calls work?"
    calls, errors = late_mean(run, "tool_calls"), late_mean(run, "tool_error_share")
    if calls == 0 or errors is None:
        return Diagnosis(question, "warn", "It is making none", ["No recent episode called a tool."])
    reasons = [f"Recently, {percent(errors)} of tool calls ended in an error."]
    if change := trend(run, "tool_error_share"):
        reasons.append(f"Early in training, {percent(change.before)} did.")
    if errors <= _MANY_TOOL_ERRORS:
        return Diagnosis(question, "good", "Mostly" if errors else "Yes", reasons)
    reasons.append(
        "The results in the samples say why: a wrong name or arguments, an exception or a timeout."
    )
    return Diagnosis(question, "warn", "Many of them fail", reasons)


def _forking(run: RunHistory) -> Diagnosis:
    question, share = "Do its conversations fork?", late_mean(run, "forked_share")
    if not share:
        return Diagnosis(question, "good", "No", ["In recent episodes, each request continued the last."])
    reasons = [
        f"Recently, an episode had {number(late_mean(run, 'segments'))} segments on average.",
        "A new segment begins when the agent trims or rewrites its history, or starts another conversation. "
        "Training stays exact, but each segment's prompt must be read afresh. The samples show where.",
    ]
    return Diagnosis(question, "unsure", f"In {percent(share)} of episodes", reasons)


def _distillation_outcome(run: RunHistory) -> str:
    if kl := trend(run, "kl"):
        return f"The KL to the reference {kl} nats per completion in {steps(run.last_step)}."
    latest = number(late_mean(run, "kl"))
    return f"The KL to the reference is {latest} nats per completion after {steps(run.last_step)}."


def _teacher_outcome(run: RunHistory) -> str:
    before, after = (number_at(row, "held_out_loss") for row in (run.before, run.after))
    if before is None or after is None:
        latest = number(late_mean(run, "loss"))
        return f"The KL to the teacher is {latest} nats per token after {steps(run.last_step)}."
    change = Change(before, after, _CLEAR_FALL * before)
    return f"The held-out KL to the teacher {change} nats per token in {steps(run.last_step)}."


def _preference_outcome(run: RunHistory) -> str:
    if run.after:
        pairs, step = "held-out", run.after["step"]
        accuracy, margin = (number_at(run.after, f"held_out_{key}") for key in ("accuracy", "margin"))
    else:
        pairs, step = "recent training", run.last_step
        accuracy, margin = (late_mean(run, key) for key in ("accuracy", "margin"))
    figures = f"accuracy is {percent(accuracy)} and the margin {number(margin)}"
    return f"On {pairs} pairs, {figures} after {steps(step)}."


def _supervised_outcome(run: RunHistory) -> str:
    for key, name in [("held_out_loss", "Held-out loss"), ("loss", "Training loss")]:
        if key in run.latest:
            step, loss = run.latest[key]
            perplexity = f" (perplexity {number(math.exp(loss))})" if loss < 100 else ""
            return f"{name} is {loss:.3f} nats per token{perplexity} after {steps(step)}."
    return f"No loss was logged in {steps(run.last_step)}."


def _learning_by(run: RunHistory, key: str, held_out_key: str, measure: str) -> Diagnosis:
    question, change, name = "Is it learning?", trend(run, key), f"the training {measure}"
    before, after = number_at(run.before, held_out_key), number_at(run.after, held_out_key)
    if before and after is not None and after < (1 - _CLEAR_FALL) * before:
        reasons = [f"The held-out {measure} fell from {number(before)} to {number(after)}."]
        return Diagnosis(question, "good", "Yes, also on held-out data", reasons)
    if change is None or change.margin is None:
        return Diagnosis(question, "unsure", "Too early to tell")
    reasons = [f"From the first tenth of the steps to the last, {name} {change}{_noise_remark(change)}."]
    if change.fell:
        return Diagnosis(question, "good", "Yes", reasons)
    if change.rose:
        return Diagnosis(question, "bad", f"No: {name} rose", [*reasons, "Try a lower --learning-rate."])
    return Diagnosis(question, "unsure", "No clear change", [*reasons, _ON_NO_CHANGE])


def _overfitting(run: RunHistory) -> Diagnosis:
    question = "Is it overfitting?"
    since = run.before["step"] if run.before else 0  # The held-out set may have changed on resume.
    points = [point for point in run.series.get("held_out_loss", []) if point.first_step >= since]
    if len(points) < 2 or "held_out_loss" not in run.latest:
        return Diagnosis(question, "unsure", "Cannot tell yet", ["That takes two held-out measurements."])
    best, last = min(points, key=lambda point: point.low), run.latest["held_out_loss"][1]
    reasons = [
        f"Held-out loss was lowest, {best.low:.3f}, at step {best.last_step:,}, and is {last:.3f} now."
    ]
    if last > 1.02 * best.low:
        return Diagnosis(question, "warn", "Perhaps: held-out loss has risen", reasons)
    return Diagnosis(question, "good", "No sign of it", reasons)
