"""The models that `pretrain` starts from random weights."""

import copy
import logging
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig, LlamaConfig, PreTrainedConfig, PreTrainedTokenizerBase

from tetherlm.corpus.corpus import Corpus
from tetherlm.corpus.tokenizers import WORD_PATTERN
from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.models.io.architecture import is_causal
from tetherlm.models.io.loaders import RandomInit
from tetherlm.models.io.repository import Repository
from tetherlm.models.io.source import ModelSource
from tetherlm.ngram import NgramConfig
from tetherlm.ngram.tokenizer import from_definition, from_vocabulary
from tetherlm.settings import PretrainSettings

log = logging.getLogger(__name__)

HEAD_WIDTH = 32
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".gguf", ".onnx")


class NewModel(NamedTuple):
    """`name` is "ngram" or "transformer" if there is no `config`. A folder may bring a `tokenizer`."""

    name: str
    config: PreTrainedConfig | None = None
    tokenizer: PreTrainedTokenizerBase | None = None

    @classmethod
    def named_by(
        cls, settings: PretrainSettings, tokenizer: PreTrainedTokenizerBase | None
    ) -> "NewModel | None":
        """None for a model that has weights."""
        model, trust = settings.model, settings.trust_remote_code
        if isinstance(model, PreTrainedConfig):
            return cls(f"a new {model.model_type} model", model, tokenizer)._checked(trust)
        if not isinstance(model, str):
            return None
        folder = expand_home(model)
        if model == "ngram" or (model == "transformer" and not (folder / "config.json").exists()):
            return cls(model, None, tokenizer)
        if not (folder / "config.json").is_file() or any(_is_weights(path) for path in folder.iterdir()):
            return None
        place = Repository.named(model)
        with place.explained():
            config = AutoConfig.from_pretrained(place.name, trust_remote_code=trust)
        log.info("%s has a config but no weights, so the model starts from random ones.", model)
        if any(folder.glob("tokenizer*")) and not (tokenizer or settings.tokenizer):
            tokenizer = ModelSource(RandomInit(place.name, config, 0, (place,)), None, trust).tokenizer
        return cls(place.name, config, tokenizer)._checked(trust)

    def source(self, corpus: Corpus, resolved: PretrainSettings) -> ModelSource:
        tokenizer = self.tokenizer or tokenizer_of(corpus)
        origin = RandomInit(
            self.name,
            self._config(corpus, tokenizer, resolved),
            resolved.seed,
            (),
            resolved.trust_remote_code,
        )
        return ModelSource(origin, tokenizer, resolved.trust_remote_code)

    def _config(
        self, corpus: Corpus, tokenizer: PreTrainedTokenizerBase, resolved: PretrainSettings
    ) -> PreTrainedConfig:
        size, width = len(corpus.vocabulary), resolved.width or 0
        tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": corpus.end_id, "pad_token_id": None}
        if self.config is not None:
            config = copy.deepcopy(self.config)
            text = config.get_text_config()
            if self.tokenizer is None or text.vocab_size < size:
                log.info("The model gets the corpus's vocabulary of %d tokens.", size)
                text.update(tokens | {"vocab_size": size})
            return config
        if self.name == "ngram":
            assert resolved.context and corpus.end_id is not None
            return NgramConfig(
                size,
                resolved.context,
                hidden_size=width,
                eos_token_id=corpus.end_id,
                unknown_id=corpus.unknown_id,
            )
        return LlamaConfig(
            vocab_size=size,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=resolved.layers,
            num_attention_heads=width // HEAD_WIDTH,
            max_position_embeddings=resolved.context,
            tie_word_embeddings=True,
            **tokens,
        )

    def _checked(self, trust_remote_code: bool) -> "NewModel":
        if self.config is not None and not (is_causal(self.config) or trust_remote_code):
            raise InputError(
                f"The config is of a {self.config.model_type} model. Give a causal language model's."
            )
        return self


def tokenizer_of(corpus: Corpus) -> PreTrainedTokenizerBase:
    if corpus.tokenizer_json and corpus.end_id is not None:
        return from_definition(corpus.tokenizer_json, corpus.end_id)
    return from_vocabulary(
        corpus.vocabulary, corpus.terminator, WORD_PATTERN if corpus.kind == "word" else None
    )


def _is_weights(path: Path) -> bool:
    return any(suffix in _WEIGHT_SUFFIXES for suffix in path.suffixes)
