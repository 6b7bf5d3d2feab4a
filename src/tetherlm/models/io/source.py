"""A model that has been found, cheaply, with its tokenizer. Its weights are loaded later."""

import copy
import hashlib
import json
from datetime import datetime
from pathlib import Path

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tetherlm.chat.format import ChatFormat
from tetherlm.chat.template import read_template
from tetherlm.errors import InputError
from tetherlm.models.io import architecture, quantising
from tetherlm.models.io.loaders import FromCheckpoint, InMemory, LoadOptions, ModelLoader, Pretrained
from tetherlm.models.io.repository import Repository
from tetherlm.models.io.saving import AuxiliaryFiles, unused_tensors
from tetherlm.models.io.stored_adapter import BASE_NOTE
from tetherlm.settings import ChatOptions

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class ModelSource:
    """A name, folder, adapter or loaded model. Making one reads its config and tokenizer, but no weights."""

    def __init__(
        self,
        model: object,
        tokenizer: PreTrainedTokenizerBase | str | Path | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
    ) -> None:
        self.loader = loader = _loader_for(model, trust_remote_code)
        self.name, self.config, self._trust = loader.name, loader.config, trust_remote_code
        self.vocab_size: int = self.config.get_text_config().vocab_size
        self.limit = architecture.context_limit(self.config)
        self._unused_tensors: dict[str, torch.Tensor] = {}
        self.is_adapter = loader.adapter_rank is not None
        if tokenizer is None and not loader.repositories:
            raise InputError("A loaded model needs its tokenizer: pass tokenizer=... as well.")
        loaded = tokenizer is not None and not isinstance(tokenizer, str | Path)
        self.tokenizer: PreTrainedTokenizerBase = tokenizer if loaded else self._load_tokenizer(tokenizer)
        if not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"tokenizer is a {type(tokenizer).__name__}. Give a transformers tokenizer.")
        if chat_template:
            self.tokenizer = copy.deepcopy(self.tokenizer) if loaded else self.tokenizer
            self.tokenizer.chat_template = read_template(chat_template, self.tokenizer)
            self.tokenizer.response_template = None  # It read the other template's calls.

    @property
    def folders(self) -> list[str]:
        """All that it was, or will be, read from."""
        loader = self.loader
        adapters = getattr(loader.module, "peft_config", {}).values() if isinstance(loader, InMemory) else ()
        bases = (adapter.base_model_name_or_path for adapter in adapters)
        names = [*(one.name for one in loader.repositories), *bases, self.tokenizer.name_or_path]
        return [name for name in names if name]

    def chat_format(self, options: ChatOptions, today: datetime | None = None) -> ChatFormat:
        return ChatFormat(self.tokenizer, options, self.end_ids(), today)

    def end_ids(self) -> tuple[int, ...]:
        """Those that the model and its tokenizer declare."""
        declared = [self.loader.generation_config.eos_token_id, self.tokenizer.eos_token_id]
        ids = {one for ids in declared if ids is not None for one in ([ids] if isinstance(ids, int) else ids)}
        return tuple(sorted(ids))

    def files_to_save(
        self, end_ids: tuple[int, ...] = (), adapter: bool = False, four_bit: bool = False
    ) -> AuxiliaryFiles:
        """The generation config gains `end_ids`, so that stock `generate` stops where training did."""
        loader = self.loader
        generation = copy.deepcopy(loader.generation_config)
        own = generation.eos_token_id
        known = [] if own is None else [own] if isinstance(own, int) else list(own)
        if missing := [one for one in end_ids if one not in known]:
            generation.eos_token_id = known + missing
        copied: dict[str, bytes] = {}
        for repo in reversed(loader.repositories) if architecture.is_wrapper(self.config) else ():
            copied |= {name: path.read_bytes() for name in _PROCESSOR_FILES if (path := repo.file(name))}
        if adapter:
            note = {"fingerprint": loader.base_fingerprint, "load_in_4bit": four_bit or loader.four_bit}
            copied[BASE_NOTE] = json.dumps(note, indent=2).encode()
        unused = {} if adapter else self._unused_tensors
        return AuxiliaryFiles(self.tokenizer, generation, copied, unused, adapter and loader.is_resized)

    def load(self, dtype: torch.dtype | None, **options: object) -> PreTrainedModel:
        """The model, with all dropout off. `options` are the other fields of `LoadOptions`."""
        module = self.loader.load(LoadOptions(dtype, **options)).eval()  # type: ignore[arg-type]
        start = self.loader.start if isinstance(self.loader, FromCheckpoint) else self.loader
        if isinstance(start, Pretrained) and not quantising.stored_method(self.config):
            self._unused_tensors = unused_tensors(module, start.repositories[-1].weight_files())
        return module

    def skeleton(self) -> PreTrainedModel:
        """The model's shapes, with no memory behind them, and no adapter."""
        with Repository(self.name).explained(), torch.device("meta"):
            return architecture.from_config(self.config, torch.float32, self._trust)

    def fingerprint(self, module: nn.Module) -> str:
        """Of the weights, tokenizer and chat template. It is the same in either compute precision."""
        digest = hashlib.sha256(
            repr((sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template)).encode()
        )
        quantised = quantising.is_quantised(module)  # Each device rounds to four bits in its own way.
        if quantised:
            digest.update(str(self.loader.base_fingerprint).encode())
        for weight in module.parameters():
            for piece in (
                weight.detach().flatten().split(2**22) if weight.is_floating_point() or not quantised else ()
            ):
                digest.update(piece.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
        return digest.hexdigest()

    def identity(self, role: str = "model") -> dict[str, object]:
        """All else that decides what the model computes, by name."""
        named: dict[str, object] = {
            f"the {role}'s {name}": value for name, value in self.loader.deciding_fields().items()
        }
        if role != "model":  # Only the model's own tokenizer is used.
            return named
        named["the special tokens that the tokenizer adds"] = self.tokenizer.encode("")
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        for part in ("normalizer", "pre_tokenizer") if backend else ():
            step = getattr(backend, part)
            state = b"" if step is None else step.__getstate__()
            named[f"the tokenizer's {part}_fingerprint"] = hashlib.sha256(state).hexdigest()
        return named | {"the model's end tokens": self.end_ids()}

    def _load_tokenizer(self, name: str | Path | None) -> PreTrainedTokenizerBase:
        repositories = self.loader.repositories
        having = (repo for repo in repositories[:-1] if repo.file("tokenizer_config.json"))
        repo = Repository(str(name)) if name else next(having, repositories[-1])
        if repo.name in ("char", "word") and not Path(repo.name).exists():
            raise InputError(
                f"tokenizer is {name!r}, which is for a new model. Pass this model's own tokenizer."
            )
        absent = InputError(
            f"{repo.name!r} holds no tokenizer. Save one there with tokenizer.save_pretrained()."
        )
        # An adapter has no config, and offline transformers 5.17 fails as it looks for one.
        config = None if repo.file("config.json") else PreTrainedConfig()
        with repo.explained():
            try:
                tokenizer = AutoTokenizer.from_pretrained(
                    repo.name, revision=repo.revision, config=config, trust_remote_code=self._trust
                )
            except ValueError as error:
                if Path(repo.name).is_dir() and not any(Path(repo.name).glob("tokenizer*")):
                    raise absent from error
                raise
        # Without their files, some kinds of tokenizer load, but know only the special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise absent
        return tokenizer


def _loader_for(model: object, trust_remote_code: bool) -> ModelLoader:
    if isinstance(model, ModelLoader):
        return model
    if isinstance(model, str):
        return Pretrained(model, trust_remote_code)
    if isinstance(model, nn.Module) and hasattr(model, "generate"):
        return InMemory(model)
    raise InputError(
        f"model is a {type(model).__name__}. Give a name, a folder or a transformers causal language model."
    )
