"""The defaults of `pretrain`, which depend on the kind of model."""

from typing import Any, NamedTuple

from tetherlm.corpus.corpus import Corpus
from tetherlm.errors import InputError
from tetherlm.models.source import ModelSource
from tetherlm.ngram import NgramConfig
from tetherlm.settings import PretrainSettings

_CHARACTERS = {"batch_size": 4096, "num_train_epochs": 6.0, "learning_rate": 2e-2, "width": 512}
# Most word n-grams occur once, so more passes mostly learn them by heart. The head is most of the model.
_WORDS = {"batch_size": 512, "num_train_epochs": 2.0, "learning_rate": 5e-3, "width": 128}
_OTHER = {"batch_size": 8, "num_train_epochs": 1.0, "learning_rate": 5e-5}
# Thousands of characters, as in Japanese, behave like words.
_LARGEST_ALPHABET = 1000
_ADAPTER_LEARNING_RATE = 2e-4
# A small corpus gets smaller batches, so that an epoch still has this many steps.
_LEAST_STEPS = 128


class Sizes(NamedTuple):
    """The settings that are known once the defaults are filled in."""

    context: int
    stride: int
    batch_size: int
    epochs: float

    @classmethod
    def of(cls, resolved: PretrainSettings) -> "Sizes":
        assert resolved.context and resolved.stride and resolved.batch_size and resolved.num_train_epochs
        return cls(resolved.context, resolved.stride, resolved.batch_size, resolved.num_train_epochs)


def resolve(settings: PretrainSettings, source: ModelSource | None, corpus: Corpus) -> PretrainSettings:
    """`source` is None for a new n-gram model."""
    if source and settings.width:
        raise InputError(
            f"--width is for a new n-gram model, and {source.name} has its shape already. Drop it."
        )
    if source is None or isinstance(source.config, NgramConfig):
        defaults = _ngram_defaults(settings, source, corpus)
    else:
        context = settings.context or min(1024, source.limit or 1024)
        if source.limit and context > source.limit:
            raise InputError(
                f"context (--context) is {context}, above this model's {source.limit}. Lower it."
            )
        defaults = _OTHER | {"context": context, "stride": context}
        if settings.lora_r or source.is_adapter:
            defaults["learning_rate"] = _ADAPTER_LEARNING_RATE
    return settings.with_defaults(**defaults)


def _ngram_defaults(settings: PretrainSettings, source: ModelSource | None, corpus: Corpus) -> dict[str, Any]:
    if source is None and settings.lora_r:
        raise InputError("LoRA adapts a trained model, and a new n-gram model is random. Drop --lora-r.")
    if source and settings.context not in (None, source.config.context):
        raise InputError(
            f"{source.name} has a context of {source.config.context}, which cannot change. Drop --context."
        )
    vocabulary = corpus.vocabulary[2:]
    is_alphabet = len(vocabulary) <= _LARGEST_ALPHABET and all(len(token) == 1 for token in vocabulary)
    defaults: dict[str, Any] = dict(_CHARACTERS if is_alphabet else _WORDS)
    defaults["batch_size"] = min(defaults["batch_size"], max(16, len(corpus) // _LEAST_STEPS))
    shape = {"context": source.config.context, "width": None} if source else {"context": 3}
    return defaults | shape | {"stride": 1}
