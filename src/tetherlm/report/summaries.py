"""Results, as text for people."""

from pathlib import Path
from typing import Any

from tetherlm.corpus.corpus import Corpus
from tetherlm.report.formatting import conversation, number, percent, steps
from tetherlm.report.history import same_prompts
from tetherlm.report.tables import held_out_rows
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
    if "reward" not in metrics:
        held_out = (after or {}).get("held_out_loss")
        kind, loss = ("Training", metrics["loss"]) if held_out is None else ("Held-out", held_out)
        lines.append(f"{kind} loss: {loss:.4f} nats a token.")
    elif after and not (before and same_prompts(before, after)):
        lines += ["", _table([after], ["Held out", "after"]), ""]
    elif before and after:
        lines += ["", _table([before, after], ["Held out", "before", "after"]), *_answers(before, after), ""]
    else:
        lines.append(f"Reward in the last step: {number(metrics['reward'])}.")
    best = (
        [f"Best:   {_near(result.best_model_dir)} (step {result.best['step']:,})"]
        if result.best and result.best_model_dir
        else []
    )
    return "\n".join([*lines, f"Model:  {_near(result.model_dir)}", *best, f"Report: {_near(result.report)}"])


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


def _table(evaluations: list[dict[str, Any]], header: list[str] | None = None) -> str:
    rows = [header] if header else []
    for label, cells in held_out_rows(evaluations):
        rows.append(
            [label, *(f"{cell.value} ({cell.interval})" if cell.interval else cell.value for cell in cells)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _answers(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    lines = []
    for earlier, later in zip(before["examples"][:_EXAMPLES], after["examples"], strict=False):
        lines += ["", shorten(conversation(later["prompt"]), _LINE)]
        for label, example in (("before", earlier), ("after ", later)):
            reply = shorten(example["completion"], _LINE)
            lines.append(f"  {label} {reply!r} (reward {number(example['reward'])})")
    return lines


def _near(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
