"""Results, as text for people."""

from pathlib import Path
from typing import Any

from tetherlm.corpus.corpus import Corpus
from tetherlm.report.diagnosis import diagnoses
from tetherlm.report.formatting import conversation, number, percent, steps
from tetherlm.report.history import comparable, read_runs
from tetherlm.report.tables import held_out_rows
from tetherlm.runs import record
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.text import shorten

_EXAMPLES = 3
_LINE = 100
_SAMPLE_TOKENS = 60
_VOCABULARY_SHOWN = 40


def of_run(result: RunResult | DryRun) -> str:
    if isinstance(result, DryRun):
        facts = (
            f"{label}:{chr(10) if chr(10) in text else ' '}{text}" for label, text in result.facts.items()
        )
        return "\n".join([*facts, "The checks passed. Nothing was written."])
    metrics, before, after = result.metrics, result.before, result.after
    lines = [f"Finished {steps(metrics['step'])}."]
    stored = record.read(result.output_dir) or {}
    compared = [before, after] if before and after and comparable(before, after, stored) else [after]
    has_table = "reward" in metrics or "kl" in metrics or "margin" in metrics
    if after and has_table:
        header = ["Held out", *["before", "after"][-len(compared) :]]
        answers = _answers(before, after) if before and len(compared) > 1 else []
        lines += ["", _table(list(filter(None, compared)), header), *answers, ""]
    else:
        lines.append(_last_figure(metrics, after or {}))
    best = (
        [f"Best:   {_near(result.best_model_dir)} (step {result.best['step']:,})"]
        if result.best and result.best_model_dir
        else []
    )
    return "\n".join([*lines, f"Model:  {_near(result.model_dir)}", *best, f"Report: {_near(result.report)}"])


def verdict(folder: Path) -> str:
    """The report's answer on whether the run learned, and any other that calls for a look."""
    found = diagnoses(read_runs([folder])[0])
    return "\n".join(
        " ".join([one.question, f"{one.answer}.", *(one.reasons if one.level != "good" else ())])
        for one in found
        if one is found[0] or one.level in ("warn", "bad")
    )


def of_evaluation(row: dict[str, Any]) -> str:
    title = f"{row['prompts']:,} prompts, {row['num_generations']} samples each; 95% intervals over prompts"
    return f"{title}\n{_table([row])}"


def of_corpus(corpus: Corpus) -> str:
    facts = corpus.describe()
    if corpus.kind == "records":
        return f"{corpus.name}: {len(corpus):,} prompt records, {facts['bytes']:,} bytes."
    return (
        f"{corpus.name}: {len(corpus):,} {corpus.kind} tokens; documents: {corpus.documents:,}; "
        f"vocabulary: {facts['vocabulary_size']:,}; unknown tokens: {percent(facts['unknown_share'])}."
    )


def of_contents(corpus: Corpus, samples: int) -> str:
    lines = [
        of_corpus(corpus),
        f"Format version {corpus.describe()['format']}; fingerprint {corpus.fingerprint[:16]}.",
    ]
    if corpus.kind == "records":
        records = corpus.records()
        return "\n".join(
            [
                *lines,
                *(f"Sample: {shorten(str(one), 400)}" for one in records.sample(min(samples, len(records)))),
            ]
        )
    shown = " ".join(map(repr, corpus.vocabulary[:_VOCABULARY_SHOWN]))
    lines.append(f"Vocabulary: {shown}{' ...' * (len(corpus.vocabulary) > _VOCABULARY_SHOWN)}")
    windows = corpus.windows(min(_SAMPLE_TOKENS, len(corpus) - 1))
    lines += [f"Sample: {corpus.decode(ids)!r}" for ids in windows.sample(min(samples, len(windows)))[0]]
    return "\n".join(lines)


def _last_figure(metrics: dict[str, Any], evaluation: dict[str, Any]) -> str:
    if "reward" in metrics:
        return f"Reward in the last step: {number(metrics['reward'])}."
    if "kl" in metrics:
        return f"KL to the teacher in the last step: {number(metrics['loss'])} nats a token."
    if "margin" in metrics:
        return (
            f"Accuracy in the last step: {percent(metrics['accuracy'])}; margin: {number(metrics['margin'])}."
        )
    held_out = evaluation.get("held_out_loss")
    kind, loss = ("Training", metrics["loss"]) if held_out is None else ("Held-out", held_out)
    return f"{kind} loss: {loss:.4f} nats a token."


def _table(evaluations: list[dict[str, Any]], header: list[str] | None = None) -> str:
    rows = [header] if header else []
    for label, cells in held_out_rows(evaluations):
        rows.append([label, *map(str, cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _answers(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    lines = []
    for earlier, later in zip(
        before.get("examples", [])[:_EXAMPLES], after.get("examples", []), strict=False
    ):
        lines += ["", shorten(conversation(later["prompt"]), _LINE)]
        for label, example in (("before", earlier), ("after ", later)):
            reply = shorten(example["completion"], _LINE)
            reward = f" (reward {number(example['reward'])})" if "reward" in example else ""
            lines.append(f"  {label} {reply!r}{reward}")
    return lines


def _near(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
