"""Looks for signs of reward hacking and of degenerate text."""

from collections import Counter
from collections.abc import Iterator

from tetherlm.report.conversations import message_parts, transcript
from tetherlm.report.formatting import conversation, number, percent
from tetherlm.report.history import LogRow, RunHistory, number_at
from tetherlm.report.trends import held_out_change, late_mean, trend

_RUNAWAY_NATS, _RUNAWAY_NATS_PER_TOKEN = 20, 0.5
_LAST_COMPLETIONS = 16
_ENDING_CHARACTERS = 400
_NGRAM_LENGTH = 8


def hacking_signs(run: RunHistory) -> list[str]:
    return [*_reward_signs(run), *_kl_signs(run), *degeneration_signs(run)]


def degeneration_signs(run: RunHistory) -> Iterator[str]:
    if (cut := trend(run, "truncated_share")) and cut.rose and cut.after > cut.before + 0.2:
        yield f"The share of completions cut off rose from {percent(cut.before)} to {percent(cut.after)}."
    if entropy := trend(run, "entropy"):
        if entropy.fell and entropy.after < entropy.before / 4:
            yield f"Entropy {entropy}: replies have become much less varied."
        if entropy.rose and entropy.after > max(2, 2 * entropy.before):
            yield f"Entropy {entropy}: replies may be turning into noise."
    replies = {
        conversation(row.get("prompt")): transcript(row.get("messages"))
        or conversation(row.get("completion"))
        for row in run.late_samples
    }
    if len(replies) >= 5 and (same := Counter(replies.values()).most_common(1)[0][1]) >= 0.8 * len(replies):
        yield f"{same} of the last {len(replies)} logged prompts got the very same reply."
    rows = run.late_samples or run.early_samples or (run.after or {}).get("examples") or []
    last = [
        [text for text in _sampled_texts(row) if is_repetitive(text)] for row in rows[-_LAST_COMPLETIONS:]
    ]
    if (repetitive := [texts[0] for texts in last if texts]) and len(repetitive) >= len(last) / 2:
        yield (
            f"The text looks degenerate: {len(repetitive)} of the last {len(last)} logged completions mostly "
            f"repeat one character or phrase, as in {repetitive[-1].strip()[-60:]!r}."
        )


def is_repetitive(text: str) -> bool:
    """Whether the text's ending is mostly one character, or one phrase over and over."""
    ending = "".join(text.split())[-_ENDING_CHARACTERS:]
    if len(ending) < 12:
        return False
    if Counter(ending).most_common(1)[0][1] >= 0.6 * len(ending):
        return True
    ngrams = [ending[start : start + _NGRAM_LENGTH] for start in range(len(ending) - _NGRAM_LENGTH + 1)]
    return len(set(ngrams)) <= len(ngrams) / 3


def _sampled_texts(row: LogRow) -> list[str]:
    sampled = [part.text for part in message_parts(row.get("messages")) if not part.inserted]
    return sampled or [conversation(row.get("completion"))]


def _reward_signs(run: RunHistory) -> Iterator[str]:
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


def _kl_signs(run: RunHistory) -> Iterator[str]:
    kl, length = late_mean(run, "kl"), late_mean(run, "completion_length") or 0
    late_reward, late_kl = (trend(run, key, after_step=run.last_step / 2) for key in ("reward", "kl"))
    stalled = late_reward is not None and not late_reward.rose
    # Against another model, the KL does not start from 0.
    start = run.series["kl"][0].mean if kl and run.settings.get("reference") else 0
    if kl and kl - start > max(_RUNAWAY_NATS, _RUNAWAY_NATS_PER_TOKEN * length):
        yield (
            f"The KL has run away to {number(kl)} nats per completion, so the reference would almost "
            "never write these replies. A higher --beta, or --target-kl, holds it back."
        )
    elif stalled and late_kl and late_kl.rose and late_kl.after > max(1, 2 * late_kl.before):
        yield f"In the second half, KL {late_kl} with no clear gain in reward."


def _has_negative_weight(run: RunHistory) -> bool:
    return any((number_at(weight) or 0) < 0 for weight in run.settings.get("reward_weights") or ())
