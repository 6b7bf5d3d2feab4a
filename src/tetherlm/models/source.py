"""Finding a model and its tokenizer, cheaply, and then loading its weights."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import find_adapter_config_file

import tetherlm.ngram  # noqa: F401  (registers the n-gram model with the Auto classes)
from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.models.adapters import load_adapter
from tetherlm.models.saving import SideFiles, no_progress_bars
from tetherlm.models.template import ChatTemplate, read_template
from tetherlm.text import first_line


class ModelSource:
    """A name, folder, adapter or loaded model. Making one reads its config and tokenizer, but no weights."""

    def __init__(
        self,
        model: object,
        tokenizer: PreTrainedTokenizerBase | str | Path | None = None,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
    ) -> None:
        self._trust = {"trust_remote_code": trust_remote_code}
        self._loaded: Any = None
        self._adapter: str | None = None
        if isinstance(model, str):
            self.name = self._base = _absolute_if_local(model)
            with self._explained():
                if adapter_config := find_adapter_config_file(self.name):
                    self._adapter, self._base = self.name, _base_of(Path(adapter_config))
                self.config = AutoConfig.from_pretrained(self._base, **self._trust)
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
                raise InputError(
                    f"{model!r} is a {self.config.model_type} model. Give a causal language model."
                )
        elif isinstance(model, nn.Module) and hasattr(model, "generate"):
            self._loaded, self.config = model, model.config
            self.name = self._base = self.config.name_or_path or f"a loaded {type(model).__name__}"
            if tokenizer is None and not self.config.name_or_path:
                raise InputError("A loaded model needs its tokenizer: pass tokenizer=... as well.")
        else:
            raise InputError(
                f"model is a {type(model).__name__}. "
                "Give a name, a folder or a transformers causal language model."
            )
        loaded = tokenizer is not None and not isinstance(tokenizer, str | Path)
        self.tokenizer: PreTrainedTokenizerBase = tokenizer if loaded else self._load_tokenizer(tokenizer)
        if chat_template:
            self.tokenizer = copy.deepcopy(self.tokenizer) if loaded else self.tokenizer
            self.tokenizer.chat_template = read_template(chat_template, self.tokenizer)
            self.tokenizer.response_template = None  # It read the other template's calls.

    @cached_property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @cached_property
    def limit(self) -> int | None:
        """The most tokens in a sequence, if the model has a limit."""
        config = self.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def is_adapter(self) -> bool:
        return self._adapter is not None or hasattr(self._loaded, "peft_config")

    def end_ids(self, template: ChatTemplate | None = None) -> tuple[int, ...]:
        """Those that the model and its tokenizer declare, and the one with which `template` ends a turn."""
        declared = [
            self._generation_config.eos_token_id,
            self.tokenizer.eos_token_id,
            template.turn_end_id if template else None,
        ]
        ids = {one for ids in declared if ids is not None for one in ([ids] if isinstance(ids, int) else ids)}
        return tuple(sorted(ids))

    def files_to_save(self, end_ids: tuple[int, ...] = ()) -> SideFiles:
        """The generation config gains `end_ids`, so that stock `generate` stops where training did."""
        generation = copy.deepcopy(self._generation_config)
        own = generation.eos_token_id
        known = [] if own is None else [own] if isinstance(own, int) else list(own)
        if missing := [one for one in end_ids if one not in known]:
            generation.eos_token_id = known + missing
        return SideFiles(self.tokenizer, generation)

    @cached_property
    def _generation_config(self) -> GenerationConfig:
        if self._loaded is not None:
            return self._loaded.generation_config
        for place in filter(None, [self._adapter, self._base]):
            with suppress(OSError):  # It need not have one.
                return GenerationConfig.from_pretrained(place)
        return GenerationConfig.from_model_config(self.config)

    def load(self, dtype: torch.dtype, *, in_place: bool = True) -> Any:
        """The model, with all dropout off.

        One that was given loaded is returned itself, or else as a twin that shares its memory until cast.
        """
        if self._loaded is not None:
            weights = self._loaded.parameters()
            shared = {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in weights}
            return (self._loaded if in_place else copy.deepcopy(self._loaded, shared)).eval()
        # The default attention silently leaves out a soft cap.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        with self._explained(), no_progress_bars():
            module, report = AutoModelForCausalLM.from_pretrained(
                self._base,
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
                attn_implementation="eager" if capped else None,
                **self._trust,
            )
            if report["missing_keys"]:
                raise InputError(
                    f"{self._base!r} has no weights for {min(report['missing_keys'])}, which would start "
                    "from random values. Give a whole causal language model."
                )
            return (load_adapter(module, self._adapter) if self._adapter else module).eval()

    def fingerprint(self, module: nn.Module) -> str:
        """Of the weights, tokenizer and chat template. It is the same in either compute precision."""
        digest = hashlib.sha256(
            repr((sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template)).encode()
        )
        for weight in module.parameters():
            for piece in weight.detach().flatten().split(2**22):
                digest.update(piece.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
        return digest.hexdigest()

    def _load_tokenizer(self, name: str | Path | None) -> Any:
        adapter_has_one = self._adapter and Path(self._adapter, "tokenizer_config.json").exists()
        place = str(name or (self._adapter if adapter_has_one else self._base))
        absent = InputError(f"{place!r} holds no tokenizer. Save one there with tokenizer.save_pretrained().")
        with self._explained():
            try:
                tokenizer = AutoTokenizer.from_pretrained(place, **self._trust)
            except ValueError as error:
                if Path(place).is_dir() and not any(Path(place).glob("tokenizer*")):
                    raise absent from error
                raise
        # Without their files, some kinds of tokenizer load, but know only the special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise absent
        return tokenizer

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # transformers, its hub and safetensors share no base class
            reason = first_line(error)
            if "trust_remote_code" in str(error):
                reason, fix = (
                    "it comes with code of its own",
                    "If you trust that code, pass --trust-remote-code.",
                )
            elif "model.safetensors" in reason:
                fix = "Weights must be safetensors, since other formats can run code as they load."
            else:
                fix = "Give a model's folder, or its Hugging Face name (a gated one needs `hf auth login`)."
            raise InputError(f"Cannot load the model {self._base!r}: {reason}. {fix}") from error


def _absolute_if_local(name: str) -> str:
    """An adapter records where its base model is, so a folder must be named from anywhere."""
    folder = expand_home(name)
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or (folder.parent / "run.json").exists()
    if not name or (is_path and not folder.exists()):
        raise InputError(f"The model is {name!r}, but there is no such folder. Check the path.")
    if not folder.exists():
        return name
    if (folder / "run.json").exists():
        raise InputError(
            f"{name!r} is a run's folder. Once the run has finished, its model is {folder / 'model'}."
        )
    if not any((folder / config).exists() for config in ("config.json", "adapter_config.json")):
        raise InputError(f"{name!r} holds no config.json. Give the folder that save_pretrained() wrote.")
    return str(folder.resolve())


def _base_of(adapter_config: Path) -> str:
    base = json.loads(adapter_config.read_text(encoding="utf-8")).get("base_model_name_or_path")
    if not base:
        raise InputError(f"{adapter_config} names no base model. Set base_model_name_or_path in that file.")
    return base
