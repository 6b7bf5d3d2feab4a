"""Runs a job and shows its progress. What can be checked without torch is checked before importing it."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tetherlm.corpus import ingest as ingesting
from tetherlm.corpus.corpus import Corpus, is_store
from tetherlm.episodes.user_code import UserCode
from tetherlm.errors import InputError, RunError
from tetherlm.progress import Callback, Progress, display
from tetherlm.prompts.prompt_set import check_source, files_in
from tetherlm.readers import expand_paths
from tetherlm.runs.output_file import check_output
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.runs.trackers import check_trackers
from tetherlm.settings import (
    DistillSettings,
    DpoSettings,
    EvalSettings,
    GenerateSettings,
    GrpoSettings,
    IngestSettings,
    MergeSettings,
    PretrainSettings,
    RunOptions,
    ServeSettings,
    SftSettings,
    TaskOptions,
)
from tetherlm.text import show
from tetherlm.trainer.runtime import tuned_process


def grpo(
    settings: GrpoSettings, tokenizer: Any = None, callback: Callback | None = None
) -> RunResult | DryRun:
    with _running() as progress, ExitStack() as stack:
        _check_data_and_reporting(settings, callback, settings.prompts, settings.eval_prompts)
        code = UserCode.load(settings, stack, settings.advantage_function)
        _require_reward(code, settings.reference)
        if settings.dynamic_sampling and not code.rewards.names:
            raise InputError(
                "With no reward every group ties, so dynamic_sampling would replace all. Drop it."
            )
        progress("Starting")
        from tetherlm.jobs.grpo.setup import train_grpo

        return train_grpo(settings, code, tokenizer, callback, progress)


def sft(settings: SftSettings, tokenizer: Any = None, callback: Callback | None = None) -> RunResult | DryRun:
    with _running() as progress:
        _check_data_and_reporting(settings, callback, settings.examples, settings.eval_examples)
        progress("Starting")
        from tetherlm.jobs.sft.setup import train_sft

        return train_sft(settings, tokenizer, callback, progress)


def dpo(settings: DpoSettings, tokenizer: Any = None, callback: Callback | None = None) -> RunResult | DryRun:
    with _running() as progress:
        _check_data_and_reporting(settings, callback, settings.examples, settings.eval_examples)
        progress("Starting")
        from tetherlm.jobs.dpo.setup import train_dpo

        return train_dpo(settings, tokenizer, callback, progress)


def distill(
    settings: DistillSettings, tokenizer: Any = None, callback: Callback | None = None
) -> RunResult | DryRun:
    with _running() as progress, ExitStack() as stack:
        _check_data_and_reporting(settings, callback, settings.prompts, settings.eval_prompts)
        code = UserCode.load(TaskOptions.of(settings), stack, scores=False)
        progress("Starting")
        from tetherlm.jobs.distill.setup import distill

        return distill(settings, code, tokenizer, callback, progress)


def pretrain(
    settings: PretrainSettings, tokenizer: Any = None, callback: Callback | None = None
) -> RunResult | DryRun:
    with _running() as progress:
        if not isinstance(settings.corpus, str | list | tuple | Corpus):
            raise InputError(
                f"corpus is a {type(settings.corpus).__name__}. Give files, a folder or a store."
            )
        if isinstance(settings.corpus, list | tuple) and not all(
            isinstance(one, str | os.PathLike) for one in settings.corpus
        ):
            raise InputError(
                "corpus is a list, but not of files. For rows, use train_sft(examples=...); for texts, pass "
                "ingest(texts=..., store=...)."
            )
        if isinstance(settings.corpus, str) and not is_store(settings.corpus):
            expand_paths([settings.corpus])
        _check_data_and_reporting(settings, callback)
        progress("Starting")
        from tetherlm.jobs.pretrain.setup import pretrain

        return pretrain(settings, tokenizer, callback, progress)


def evaluate(settings: EvalSettings, tokenizer: Any = None) -> dict[str, Any]:
    with _running() as progress, ExitStack() as stack:
        check_source(settings.prompts)
        check_output(settings, files_in(settings.prompts))
        code = UserCode.load(settings, stack)
        _require_reward(code, settings.reference)
        progress("Starting")
        from tetherlm.jobs.evaluate.setup import evaluate

        return evaluate(settings, code, tokenizer, progress)


def generate(settings: GenerateSettings, tokenizer: Any = None) -> list[dict[str, Any]]:
    """The completions, unless they go to `output`."""
    with _running() as progress:
        if settings.prompts is not None:
            check_source(settings.prompts)
        check_output(settings, files_in(settings.prompts))
        progress("Starting")
        from tetherlm.jobs.generate import generate

        return generate(settings, tokenizer, progress)


def serve(settings: ServeSettings) -> None:
    """Runs until the process is stopped."""
    with _running():
        from tetherlm.jobs.serve import serve

        serve(settings, lambda url: show(f"Serving at {url}. Ctrl-C stops it."), stop=Future())


def merge(settings: MergeSettings) -> Path:
    with _running() as progress:
        progress("Merging")
        from tetherlm.jobs.merge import merge

        return merge(settings)


def ingest(settings: IngestSettings, **objects: Any) -> Corpus:
    """`objects` are what only Python can give: `texts`, and a loaded tokenizer."""
    with _running() as progress:
        return ingesting.ingest(
            **settings.model_dump(exclude_unset=True) | objects, on_progress=partial(progress, "Reading")
        )


def _require_reward(code: UserCode, reference: object) -> None:
    if not code.rewards.names and reference is None:
        raise InputError(
            "--reward is required, unless an environment has get_reward() or there is a --reference. "
            f"{EvalSettings.model_fields['reward'].description}"
        )


def _check_data_and_reporting(settings: RunOptions, callback: Callback | None, *sources: object) -> None:
    for source in sources:
        if source is not None:
            check_source(source)
    check_trackers(settings.report_to)
    if callback is not None and not callable(callback):
        raise InputError(f"callback is a {type(callback).__name__}. Give one function of a step's metrics.")


@contextmanager
def _running() -> Iterator[Progress]:
    with tuned_process(), display() as progress:
        try:
            yield progress
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and not re.search(
                "out of memory|can't allocate memory", str(error)
            ):
                raise
            explained = RunError(
                "Memory ran out. Close other programs, or use a smaller model or shorter sequences."
            )
            explained.__notes__ = getattr(error, "__notes__", [])
            raise explained from error
