"""The Python functions. Their keywords are the flags of the command of the same job.

The classes here add the keywords that only Python can give. `signature_of` documents every argument.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tetherlm import preflight
from tetherlm.corpus.corpus import Corpus, open_corpus
from tetherlm.progress import Callback
from tetherlm.report import summaries
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import (
    DistillSettings,
    DpoSettings,
    EvalSettings,
    GenerateSettings,
    GrpoSettings,
    IngestSettings,
    MergeSettings,
    PretrainSettings,
    SftSettings,
)
from tetherlm.settings.base import Settings, option
from tetherlm.settings.signatures import TokenizerKeyword, signature_of
from tetherlm.settings.types import Parsed, StrPath
from tetherlm.text import show

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = [
    "distill",
    "evaluate",
    "generate",
    "ingest",
    "merge",
    "open_corpus",
    "pretrain",
    "train_dpo",
    "train_grpo",
    "train_sft",
]

_AnyTokenizer: TypeAlias = Parsed["StrPath | PreTrainedTokenizerBase | None", Any]
_ANY_TOKENIZER = "char, word, a Hugging Face model's name or folder, or a loaded tokenizer."


class _CallbackKeyword(Settings):
    callback: Callback | None = option(None, "A function that is called with each step's metrics.")


class _GrpoKeywords(_CallbackKeyword, TokenizerKeyword, GrpoSettings): ...


class _SftKeywords(_CallbackKeyword, TokenizerKeyword, SftSettings): ...


class _DpoKeywords(_CallbackKeyword, TokenizerKeyword, DpoSettings): ...


class _DistillKeywords(_CallbackKeyword, TokenizerKeyword, DistillSettings): ...


class _EvalKeywords(TokenizerKeyword, EvalSettings): ...


class _GenerateKeywords(TokenizerKeyword, GenerateSettings): ...


class _PretrainKeywords(_CallbackKeyword, PretrainSettings):
    tokenizer: _AnyTokenizer = option(None, _ANY_TOKENIZER)


class _IngestKeywords(IngestSettings):  # type: ignore[misc]
    tokenizer: _AnyTokenizer = option(None, _ANY_TOKENIZER)
    texts: Iterable[str] | None = option(None, "Documents to read instead of files, one string each.")


@signature_of(_GrpoKeywords)
def train_grpo(*, tokenizer: Any = None, callback: Callback | None = None, **options: Any) -> RunResult:
    """Tune `model` on `prompts` toward `reward`, into `output_dir`.

    `model` may be a loaded one, with its `tokenizer`; it is then trained in place. `prompts` may be a list or
    a `datasets.Dataset`, and a reward a function.
    """
    settings = GrpoSettings.parse(options)
    return _returned(preflight.grpo(settings, tokenizer, callback), settings.output_dir)


@signature_of(_SftKeywords)
def train_sft(*, tokenizer: Any = None, callback: Callback | None = None, **options: Any) -> RunResult:
    """Tune `model` on `examples`, into `output_dir`.

    `model` may be a loaded one, with its `tokenizer`. `examples` may be a list or a `datasets.Dataset`.
    """
    settings = SftSettings.parse(options)
    return _returned(preflight.sft(settings, tokenizer, callback), settings.output_dir)


@signature_of(_DpoKeywords)
def train_dpo(*, tokenizer: Any = None, callback: Callback | None = None, **options: Any) -> RunResult:
    """Tune `model` to prefer the chosen reply of each pair in `examples`, into `output_dir`.

    `model` may be a loaded one, with its `tokenizer`. `examples` may be a list or a `datasets.Dataset`.
    """
    settings = DpoSettings.parse(options)
    return _returned(preflight.dpo(settings, tokenizer, callback), settings.output_dir)


@signature_of(_DistillKeywords)
def distill(*, tokenizer: Any = None, callback: Callback | None = None, **options: Any) -> RunResult:
    """Teach `model` to predict as `teacher` does, on its own completions of `prompts`, into `output_dir`.

    Either may be a loaded model, with the `tokenizer` that both use.
    """
    settings = DistillSettings.parse(options)
    return _returned(preflight.distill(settings, tokenizer, callback), settings.output_dir)


@signature_of(_PretrainKeywords)
def pretrain(*, callback: Callback | None = None, **options: Any) -> RunResult:
    """Train on `corpus` to predict the next token.

    `corpus` may be an open one, and `model` a config, or a loaded one with its `tokenizer`.
    """
    loaded = _take_loaded_tokenizer(options)
    settings = PretrainSettings.parse(options)
    return _returned(preflight.pretrain(settings, loaded.get("tokenizer"), callback), settings.output_dir)


@signature_of(_EvalKeywords)
def evaluate(*, tokenizer: Any = None, **options: Any) -> dict[str, Any]:
    """Measure `model` on `prompts` by `reward`. Returns what `tetherlm eval --json` prints."""
    return preflight.evaluate(EvalSettings.parse(options), tokenizer)


@signature_of(_GenerateKeywords)
def generate(model: Any, prompt: Any = "", *, tokenizer: Any = None, **options: Any) -> list[str]:
    """`num_generations` completions of a text, of a list of messages, or of each of `prompts`.

    With `output` they go to that file, and none is returned.
    """
    settings = GenerateSettings.parse({"model": model, "prompt": prompt, **options})
    return [row["completion"] for row in preflight.generate(settings, tokenizer)]


@signature_of(MergeSettings)
def merge(model: StrPath, output_dir: StrPath, **options: Any) -> Path:
    """Write a plain model, of an adapter and its base or of a checkpoint. Returns its folder."""
    return preflight.merge(MergeSettings.parse({"model": model, "output_dir": output_dir, **options}))


@signature_of(_IngestKeywords)
def ingest(
    files: Any = (), store: Any = None, *, texts: Iterable[str] | None = None, **options: Any
) -> Corpus:
    """Stream `files`, or `texts` (each string a document), into `store`, and open it."""
    loaded = _take_loaded_tokenizer(options)
    is_several = isinstance(files, Iterable) and not isinstance(files, str)
    named = {"files": list(files) if is_several else files} | ({} if store is None else {"store": store})
    return preflight.ingest(IngestSettings.parse(named | options), texts=texts, **loaded)


def _take_loaded_tokenizer(options: dict[str, Any]) -> dict[str, Any]:
    is_loaded = not isinstance(options.get("tokenizer"), str | os.PathLike | None)
    for_loaded_model = hasattr(options.get("model"), "generate") and "tokenizer" in options
    return {"tokenizer": options.pop("tokenizer")} if is_loaded or for_loaded_model else {}


def _returned(result: RunResult | DryRun, output_dir: str) -> RunResult:
    if isinstance(result, RunResult):
        return result
    show(summaries.of_run(result))
    return RunResult(Path(output_dir))
