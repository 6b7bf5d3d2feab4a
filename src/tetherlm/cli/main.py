"""The `tetherlm` command."""

import difflib
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import tetherlm
from tetherlm import preflight
from tetherlm import settings as options
from tetherlm.cli.flags import parse_flags
from tetherlm.cli.usage import help_text
from tetherlm.corpus.corpus import open_corpus
from tetherlm.errors import InputError, RunError, TetherError
from tetherlm.readers.addresses import redact
from tetherlm.report import summaries, write_report
from tetherlm.runs import strict_json
from tetherlm.text import show, visible


class Command(NamedTuple):
    """`run` returns the text to print; `run_for_json`, the objects."""

    settings: type[options.Settings]
    run: Callable[[Any], str]
    run_for_json: Callable[[Any], list[dict[str, Any]]] | None = None


def _generate(settings: options.GenerateSettings) -> str:
    texts = [row["completion"] for row in preflight.generate(settings)]
    return ("\n---\n" if any("\n" in text for text in texts) else "\n").join(texts)


def _serve(settings: options.ServeSettings) -> str:
    preflight.serve(settings)
    return ""


def _ingest(settings: options.IngestSettings) -> str:
    with preflight.ingest(settings) as corpus:
        return summaries.of_corpus(corpus)


def _inspect(settings: options.InspectSettings) -> str:
    with open_corpus(settings.store) as corpus:
        verified = f"\nAll {corpus.verify():,} blocks match their checksums." if settings.verify else ""
        return summaries.of_contents(corpus, settings.sample) + verified


COMMANDS = {
    "grpo": Command(options.GrpoSettings, lambda settings: summaries.of_run(preflight.grpo(settings))),
    "sft": Command(options.SftSettings, lambda settings: summaries.of_run(preflight.sft(settings))),
    "dpo": Command(options.DpoSettings, lambda settings: summaries.of_run(preflight.dpo(settings))),
    "distill": Command(
        options.DistillSettings, lambda settings: summaries.of_run(preflight.distill(settings))
    ),
    "eval": Command(
        options.EvalSettings,
        lambda settings: summaries.of_evaluation(preflight.evaluate(settings)),
        lambda settings: [preflight.evaluate(settings)],
    ),
    "generate": Command(options.GenerateSettings, _generate, preflight.generate),
    "serve": Command(options.ServeSettings, _serve),
    "report": Command(
        options.ReportSettings, lambda settings: str(write_report(settings.runs, settings.output))
    ),
    "merge": Command(options.MergeSettings, lambda settings: str(preflight.merge(settings))),
    "pretrain": Command(
        options.PretrainSettings, lambda settings: summaries.of_run(preflight.pretrain(settings))
    ),
    "ingest": Command(options.IngestSettings, _ingest),
    "inspect": Command(options.InspectSettings, _inspect),
}


def main(arguments: list[str] | None = None) -> int:
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except (TetherError, KeyboardInterrupt) as error:
        headline = f"Error: {error}" if isinstance(error, TetherError) else "Interrupted."
        print(visible("\n".join([headline, *getattr(error, "__notes__", [])])), file=sys.stderr)
        return getattr(error, "exit_status", 130)
    return 0


def _run(arguments: list[str]) -> None:
    name, *flags = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        _print(f"tetherlm {tetherlm.__version__}" if name == "--version" else _overview())
        return
    if name not in COMMANDS:
        close = difflib.get_close_matches(name, COMMANDS, n=1, cutoff=0.5)
        fix = f"Did you mean {close[0]!r}?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"There is no command {redact(name)!r}. {fix}")
    command = COMMANDS[name]
    offers_json = command.run_for_json is not None
    if "--help" in flags or "-h" in flags:
        _print(help_text(command.settings, name, offers_json))
        return
    settings, as_json = parse_flags(command.settings, name, flags, offers_json)
    if as_json and command.run_for_json:
        with redirect_stdout(sys.stderr):  # What a reward prints must not reach the script that reads this.
            rows = command.run_for_json(settings)
        for row in rows:
            _print(json.dumps(strict_json.as_stored(row)))
        return
    text = command.run(settings)
    if not (name == "generate" and getattr(settings, "output", None)):
        _print(text)


def _print(text: str) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    try:
        show(text)
    except OSError as error:
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # Then the reader has left, as `head` does.
            raise RunError(
                f"Could not write to standard output: {error.strerror}. Send it elsewhere."
            ) from None


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{command.settings.__doc__}" for name, command in COMMANDS.items())
    hint = "`tetherlm COMMAND --help` lists its flags."
    return f"usage: tetherlm COMMAND ...\n\n{tetherlm.__doc__}\n\n{commands}\n\n{hint}"
