"""What a run's numbers say, in words: the outcome, and the answers to the usual two questions."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tetherlm.report.history import Run, number_at
from tetherlm.report.trends import Change, held_out_change, trend
from tetherlm.report.wording import conversation, number, percent, steps


@dataclass(frozen=True)
class Verdict:
    question: str
    tone: Literal["good", "unsure", "warn", "bad"]
    answer: str
    reasons: list[str] = field(default_factory=list)


def outcome(run: Run) -> str:
    if not run.last_step:
        return "No step has finished yet."
    if run.record["kind"] == "pretrain":
        return _pretraining_outcome(run)
    if (held_out := held_out_change(run)) and run.before and run.after:
        taken = steps(run.after["step"] - run.before["step"])
        return f"Held-out reward {held_out} in {taken}{_at_kl(number_at(run.after, 'kl'))}."
    if training := trend(run, "reward"):
        cost = _at_kl(kl.after if (kl := trend(run, "kl")) else None)
        return f"Training reward {training} in {steps(run.last_step)}{cost}."
    if "reward" in run.latest:
        return f"Training reward is {number(run.latest['reward'][1])} after {steps(run.last_step)}."
    return f"No completion was scored in {steps(run.last_step)}."


def _at_kl(kl: float | None) -> str:
    return "" if kl is None else f", at a KL of {number(kl)} nats a completion"


def verdicts(run: Run) -> list[Verdict]:
    if not run.last_step:
        return []
    if run.record["kind"] == "pretrain":
        return [_loss_falling(run), _overfitting(run)]
    return [_learning(run), _gaming(run)]


def _learning(run: Run) -> Verdict:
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
        reasons.append(f"Of late, {percent(no_signal.after)} of groups tie, so the reward teaches little.")
    if not run.before:
        reasons.append("There are no held-out prompts (--eval-prompts) to confirm it.")
    if held_out and held_out.rose:
        return Verdict(question, "good", "Yes, also on held-out prompts", reasons)
    if held_out and held_out.fell:
        return Verdict(question, "bad", "No: held-out reward fell", reasons)
    if training and training.rose:
        return Verdict(question, "warn" if held_out else "good", "On the training prompts, yes", reasons)
    if training and training.fell:
        return Verdict(question, "bad", "No: training reward fell", reasons)
    judged = any(change and change.margin is not None for change in (held_out, training))
    return Verdict(question, "unsure", "No clear change" if judged else "Too early to tell", reasons)


def _noise_remark(change: Change) -> str:
    return (
        ", which is within the noise"
        if change.margin is not None and not (change.rose or change.fell)
        else ""
    )


def _gaming(run: Run) -> Verdict:
    question = "Is the reward being gamed?"
    if signs := list(_signs_of_gaming(run)):
        answer = f"{len(signs)} sign{'s' if len(signs) > 1 else ''} to check in the samples"
        return Verdict(question, "warn", answer, signs)
    training = trend(run, "reward")
    if training is None or training.margin is None:
        return Verdict(question, "unsure", "Too early to tell")
    reasons = [
        f"{name} {change}{unit}."
        for name, key, unit in [("Length", "completion_length", " tokens"), ("Entropy", "entropy", "")]
        if (change := trend(run, key))
    ]
    reasons.append("Numbers cannot rule it out: read the samples too.")
    return Verdict(question, "good", "None of the usual signs", reasons)


def _signs_of_gaming(run: Run) -> Iterator[str]:
    training, held_out = trend(run, "reward"), held_out_change(run)
    if training and training.rose:
        is_current = run.after is not None and run.after["step"] >= 0.9 * run.last_step
        gain = training.after - training.before
        if is_current and held_out and held_out.after - held_out.before + (held_out.margin or 0) < gain / 2:
            yield f"Training reward {training}, but held-out reward {held_out}."
        for key in run.reward_parts if len(run.reward_parts) > 1 else ():
            # Under a negative weight, a falling reward is the aim.
            if (part := trend(run, key)) and part.fell and not _has_negative_weight(run):
                yield f"The total rose while {key.removeprefix('rewards/')} {part}."
    if (length := trend(run, "completion_length")) and (
        (length.fell and length.after < length.before / 2)
        or (length.rose and length.after > length.before * 2)
    ):
        yield f"Length {length} tokens. Is length what the reward should pay for?"
    if (cut := trend(run, "truncated_share")) and cut.rose and cut.after > cut.before + 0.2:
        yield f"The share of completions cut off rose from {percent(cut.before)} to {percent(cut.after)}."
    if (entropy := trend(run, "entropy")) and entropy.fell and entropy.after < entropy.before / 4:
        yield f"Entropy {entropy}: replies have become much less varied."
    late_reward, late_kl = (trend(run, key, after_step=run.last_step / 2) for key in ("reward", "kl"))
    stalled = late_reward is not None and not late_reward.rose
    if stalled and late_kl and late_kl.rose and late_kl.after > max(1, 2 * late_kl.before):
        yield f"In the second half, KL {late_kl} with no clear gain in reward."
    replies = {
        conversation(row.get("prompt")): conversation(row.get("completion")) for row in run.late_samples
    }
    if len(replies) >= 5 and (same := Counter(replies.values()).most_common(1)[0][1]) >= 0.8 * len(replies):
        yield f"{same} of the last {len(replies)} logged prompts got the very same reply."


def _has_negative_weight(run: Run) -> bool:
    return any((number_at(weight) or 0) < 0 for weight in run.settings.get("reward_weights") or ())


def _pretraining_outcome(run: Run) -> str:
    for key, name in [("held_out_loss", "Held-out loss"), ("loss", "Training loss")]:
        if key in run.latest:
            step, loss = run.latest[key]
            perplexity = f" (perplexity {number(math.exp(loss))})" if loss < 100 else ""
            return f"{name} is {loss:.3f} nats a token{perplexity} after {steps(step)}."
    return f"No loss was logged in {steps(run.last_step)}."


def _loss_falling(run: Run) -> Verdict:
    question, loss = "Is it learning?", trend(run, "loss")
    if loss is None or loss.margin is None:
        return Verdict(question, "unsure", "Too early to tell")
    reasons = [f"From the first tenth of the steps to the last, training loss {loss}{_noise_remark(loss)}."]
    if loss.fell:
        return Verdict(question, "good", "Yes", reasons)
    if loss.rose:
        return Verdict(question, "bad", "No: loss rose", [*reasons, "Try a lower --learning-rate."])
    return Verdict(question, "unsure", "No clear change", reasons)


def _overfitting(run: Run) -> Verdict:
    question, points = "Is it overfitting?", run.series.get("held_out_loss", [])
    if len(points) < 2:
        return Verdict(question, "unsure", "Cannot tell yet", ["That takes two held-out measurements."])
    best, last = min(points, key=lambda point: point.low), run.latest["held_out_loss"][1]
    reasons = [
        f"Held-out loss was lowest, {best.low:.3f}, at step {best.last_step:,}, and is {last:.3f} now."
    ]
    if last > 1.02 * best.low:
        return Verdict(question, "warn", "Perhaps: held-out loss has risen", reasons)
    return Verdict(question, "good", "No sign of it", reasons)
