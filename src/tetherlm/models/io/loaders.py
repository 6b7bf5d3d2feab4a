"""A loader for each source of weights: files, the caller, random numbers, or a checkpoint."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from tetherlm.errors import InputError
from tetherlm.models.io import architecture, quantising, stored_adapter
from tetherlm.models.io.adapters import Lora, add_lora, without_peft
from tetherlm.models.io.repository import Repository
from tetherlm.models.io.saving import no_progress_bars

# These say how a model was saved or is run, not what it computes.
_INCIDENTAL_CONFIG = ("transformers_version", "architectures", "dtype", "use_cache", "auto_map")


class LoadOptions(NamedTuple):
    """With no `dtype`, weights keep the type that they are stored in."""

    dtype: torch.dtype | None
    # Only quantised weights go there at once.
    device: torch.device = torch.device("cpu")
    four_bit: bool = False
    dequantised: bool = False
    # A caller's model is itself returned, or else a copy that shares its memory until cast.
    in_place: bool = True
    # Loads a multimodal model by its causal class, and trains or adapts every layer that this gives it.
    causal_class: bool = False


class ModelLoader(ABC):
    """`repositories` are searched in turn for the tokenizer and such files. The last has the weights."""

    name: str
    config: PreTrainedConfig
    repositories: tuple[Repository, ...] = ()
    # The rank of the adapter that it has, or None.
    adapter_rank: int | None = None
    four_bit = False
    # Whether the embeddings differ from the base's, so that an adapter must hold them.
    is_resized = False

    @abstractmethod
    def load(self, options: LoadOptions) -> PreTrainedModel: ...

    @property
    def base_fingerprint(self) -> str | None:
        """Of the config and the weights under any adapter, if it was loaded from files."""
        return None

    def config_fields(self) -> dict[str, Any]:
        return json.loads(self.config.to_json_string())

    def deciding_fields(self) -> dict[str, Any]:
        """What decides the text model's outputs, beside its weights."""
        config = self.config_fields()
        config |= config.pop("text_config", None) or {}
        return {
            name: value
            for name, value in config.items()
            if not (name.startswith("_") or name.endswith("_config")) and name not in _INCIDENTAL_CONFIG
        }

    @cached_property
    def generation_config(self) -> GenerationConfig:
        for repository in self.repositories:
            with suppress(OSError):  # It need not have one.
                return GenerationConfig.from_pretrained(repository.name, revision=repository.revision)
        return GenerationConfig.from_model_config(self.config)


class Pretrained(ModelLoader):
    """A model or an adapter, in a folder or on the Hub."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        named, self._trust = Repository.named(name), trust_remote_code
        adapter_config = named.file(stored_adapter.CONFIG)
        self._adapter = adapter = adapter_config and stored_adapter.StoredAdapter(named, adapter_config)
        self.name, self.repositories = named.name, (named, adapter.base) if adapter else (named,)
        self._base = base = self.repositories[-1]
        with base.explained():
            self.config = AutoConfig.from_pretrained(
                base.name, revision=base.revision, trust_remote_code=self._trust
            )
        if not architecture.is_causal(self.config) and not trust_remote_code:
            raise InputError(f"{name!r} is a {self.config.model_type} model. Give a causal language model.")
        self._stored_config = copy.deepcopy(self.config)
        self.four_bit = bool(adapter and adapter.needs_four_bits)
        if adapter:
            self.adapter_rank, self.is_resized = adapter.rank, adapter.vocab_size is not None
            text = self.config.get_text_config()
            text.vocab_size = adapter.vocab_size or text.vocab_size

    @cached_property
    def base_fingerprint(self) -> str:
        return self._base.fingerprint(json.dumps(super().deciding_fields(), sort_keys=True))

    def deciding_fields(self) -> dict[str, Any]:
        return super().deciding_fields() | (self._adapter.scaling if self._adapter else {})

    def config_fields(self) -> dict[str, Any]:
        """As written, since each version of transformers fills in other defaults."""
        return PreTrainedConfig.get_config_dict(self._base.name, revision=self._base.revision)[0]

    def load(self, options: LoadOptions) -> PreTrainedModel:
        base, adapter, config = self._base, self._adapter, self._stored_config
        base.weight_files()
        if adapter:
            adapter.refuse_changed_base(lambda: self.base_fingerprint)
        whole = not options.causal_class and (not adapter or adapter.is_for_a_wrapper)
        quantisation = quantising.loading_options(
            config, options.four_bit or self.four_bit, options.dtype or torch.float32, options.device
        )
        with base.explained(), no_progress_bars():
            module, report = architecture.auto_class(config, whole).from_pretrained(
                base.name,
                revision=base.revision,
                dtype=options.dtype or "auto",
                use_safetensors=True,
                use_kernels=False,  # They are code from the Hub, which a GPU would download and run.
                output_loading_info=True,
                attn_implementation=architecture.attention_for(config),
                trust_remote_code=self._trust,
                **quantisation,
            )
            if report["missing_keys"]:
                raise InputError(
                    f"{base.name!r} has no weights for {min(report['missing_keys'])}, which would start "
                    "from random values. Give a whole causal language model."
                )
            if options.dequantised and quantising.is_quantised(module):
                module = module.dequantize(options.dtype)
            return adapter.load_onto(module) if adapter else module


class InMemory(ModelLoader):
    """A model that the caller has loaded."""

    def __init__(self, module: PreTrainedModel) -> None:
        self.module, self.config, self.generation_config = module, module.config, module.generation_config
        self.name = self.config.name_or_path or f"a loaded {type(module).__name__}"
        self.repositories = (Repository(self.name),) if self.config.name_or_path else ()
        if hasattr(module, "peft_config"):
            self.adapter_rank = getattr(next(iter(module.peft_config.values()), None), "r", 0)
        # Other kinds than NF4 could not be made again from the base's files.
        self.four_bit = any(getattr(weight, "quant_type", None) == "nf4" for weight in module.parameters())

    @cached_property
    def is_resized(self) -> bool:  # type: ignore[override]
        with suppress(OSError, ValueError):  # It need not have come from anywhere.
            stored = AutoConfig.from_pretrained(
                self.config.name_or_path, local_files_only=True, trust_remote_code=False
            )
            return stored.get_text_config().vocab_size != self.config.get_text_config().vocab_size
        return False

    def load(self, options: LoadOptions) -> PreTrainedModel:
        if options.four_bit and not quantising.is_quantised(self.module):
            raise InputError("A loaded model cannot be put into 4 bits. Pass its name or folder instead.")
        module = self.module if options.in_place else shallow_copy(self.module)
        # Hub kernels would be downloaded again at each change of mode, and need not have a backward pass.
        without_peft(module).use_kernels = False
        return module


class RandomInit(ModelLoader):
    """A new model, whose weights follow from `seed`. With no seed they are left for a checkpoint to fill."""

    def __init__(
        self,
        name: str,
        config: PreTrainedConfig,
        seed: int | None,
        repositories: tuple[Repository, ...] = (),
        trust: bool = False,
    ) -> None:
        self.name, self.config, self.repositories = name, config, repositories
        self._seed, self._trust = seed, trust

    def load(self, options: LoadOptions) -> PreTrainedModel:
        with torch.random.fork_rng(devices=[]), no_init_weights() if self._seed is None else nullcontext():
            torch.default_generator.manual_seed(self._seed or 0)
            module = architecture.from_config(self.config, torch.float32, self._trust)
        module.tie_weights()
        return module


class FromCheckpoint(ModelLoader):
    """The model that a run started from, with its new adapter if it had one, and then the trained weights."""

    def __init__(
        self,
        folder: Path,
        side_files: tuple[Repository, ...],
        start: ModelLoader,
        lora: Lora,
        start_options: LoadOptions,
        weights: Callable[[], Iterator[tuple[str, Tensor]]],
    ) -> None:
        self.name, self.config, self.repositories = str(folder), start.config, side_files + start.repositories
        self.adapter_rank, self.is_resized = lora.rank or start.adapter_rank, start.is_resized
        self.four_bit = start_options.four_bit or start.four_bit
        self.start, self.lora, self.start_options, self._weights = start, lora, start_options, weights

    @property
    def base_fingerprint(self) -> str | None:
        return None if self.adapter_rank is None else self.start.base_fingerprint

    @torch.no_grad()
    def load(self, options: LoadOptions) -> PreTrainedModel:
        if options.four_bit and not self.four_bit:
            raise InputError(f"{self.name} is not in 4 bits. Make it a model first, with `tetherlm merge`.")
        causal_class = self.start_options.causal_class
        dtype = options.dtype or torch.float32
        module = self.start.load(
            options._replace(four_bit=self.four_bit, causal_class=causal_class, dtype=dtype)
        )
        if self.lora.rank and self.start.adapter_rank is None:
            module = add_lora(module, *self.lora, everywhere=causal_class)
        weights = dict(module.named_parameters())
        missing = set(weights) if isinstance(self.start, RandomInit) else set()
        for name, values in self._weights():
            if name not in weights or weights[name].shape != values.shape:
                raise InputError(
                    f"{self.name} does not fit {self.start.name}, which it started from, at {name}."
                )
            weights[name].data = values.to(weights[name], copy=True)
            missing.discard(name)
        if missing:
            raise InputError(f"{self.name} lacks the frozen weight {min(missing)}. Use the run's model/.")
        return module


def shallow_copy(module: nn.Module) -> PreTrainedModel:
    """A copy with weights of its own that share the memory of `module`'s."""
    shared: dict[int, object] = {}
    for weight in module.parameters():
        if state := getattr(weight, "quant_state", None):
            shared |= {id(weight): weight, id(state): state}
        else:
            shared[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
    return copy.deepcopy(module, shared)
