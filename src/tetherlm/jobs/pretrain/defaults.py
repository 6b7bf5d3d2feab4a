"""The defaults of `pretrain`, which depend on the kind of model."""

from typing import Any, NamedTuple

from tetherlm.corpus.corpus import Corpus
from tetherlm.errors import InputError
from tetherlm.jobs.pretrain.new_model import HEAD_WIDTH, NewModel
from tetherlm.models.io.architecture import context_limit
from tetherlm.models.io.source import ModelSource
from tetherlm.ngram import NgramConfig
from tetherlm.ngram import training as ngram
from tetherlm.settings import PretrainSettings, flag

_CHARACTERS = {"batch_size": 4096, "num_train_epochs": 6.0, "learning_rate": 2e-2, "width": 512}
# Most word n-grams occur once, so more passes mostly learn them by heart. The head is most of the model.
_WORDS = {"batch_size": 512, "num_train_epochs": 2.0, "learning_rate": 5e-3, "width": 128}
_OTHER = {"batch_size": 8, "num_train_epochs": 1.0, "learning_rate": 5e-5}
_TRANSFORMER = {"batch_size": 16, "num_train_epochs": 3.0, "learning_rate": 1.5e-3, "width": 128, "layers": 4}
_TRANSFORMER_CONTEXT = 64
_FROM_CONFIG = _OTHER | {"learning_rate": 6e-4}
_NEW_WARMUP = 0.05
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


def resolve(settings: PretrainSettings, model: ModelSource | NewModel, corpus: Corpus) -> PretrainSettings:
    _refuse_idle_settings(settings, model)
    if isinstance(model.config, NgramConfig) or (model.config is None and model.name == "ngram"):
        defaults = _ngram_defaults(settings, model.config, corpus)
        return _with_unset(settings.with_defaults(**defaults), weight_decay=ngram.WEIGHT_DECAY)
    limit = model.config and context_limit(model.config)
    context = settings.context or (min(1024, limit or 1024) if model.config else _TRANSFORMER_CONTEXT)
    if limit and context > limit:
        raise InputError(f"context (--context) is {context}, above this model's {limit}. Lower it.")
    settings = settings.with_defaults(context=context, stride=context)
    if isinstance(model, ModelSource):
        adapts = settings.lora_r or model.is_adapter
        return settings.with_defaults(
            **_OTHER | ({"learning_rate": _ADAPTER_LEARNING_RATE} if adapts else {})
        )
    settings = settings.with_defaults(**_TRANSFORMER if model.config is None else _FROM_CONFIG)
    if (settings.width or 0) % HEAD_WIDTH:
        raise InputError(
            f"width (--width) is {settings.width}. Give a multiple of {HEAD_WIDTH}, a head's size."
        )
    return settings if settings.warmup_steps else _with_unset(settings, warmup_ratio=_NEW_WARMUP)


def _refuse_idle_settings(settings: PretrainSettings, model: ModelSource | NewModel) -> None:
    for name in ("width", "layers"):
        if getattr(settings, name) and model.config is not None:
            raise InputError(
                f"{flag(name)} is for a new model, and {model.name} has its shape already. Drop it."
            )
    if settings.layers and model.name == "ngram":
        raise InputError("An n-gram model has one hidden layer. Drop --layers, or pass --model transformer.")
    if isinstance(model, NewModel) and settings.lora_r:
        raise InputError("LoRA adapts a trained model, and a new model is random. Drop --lora-r.")


def _with_unset(settings: PretrainSettings, **values: float) -> PretrainSettings:
    unset = values.keys() - settings.model_fields_set
    return settings.model_copy(update={name: values[name] for name in unset})


def _ngram_defaults(settings: PretrainSettings, config: NgramConfig | None, corpus: Corpus) -> dict[str, Any]:
    if config and settings.context not in (None, config.context):
        raise InputError(
            f"This model has a context of {config.context}, which cannot change. Drop --context."
        )
    vocabulary = corpus.vocabulary[2:]
    is_alphabet = len(vocabulary) <= _LARGEST_ALPHABET and all(len(token) == 1 for token in vocabulary)
    defaults: dict[str, Any] = dict(_CHARACTERS if is_alphabet else _WORDS)
    defaults["batch_size"] = min(defaults["batch_size"], max(16, len(corpus) // _LEAST_STEPS))
    shape = {"context": config.context, "width": None} if config else {"context": 3}
    return defaults | shape | {"stride": 1}
