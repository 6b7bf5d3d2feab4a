"""A model on its device, in the compute precision."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tetherlm.errors import InputError
from tetherlm.models.io import quantising, stored_adapter
from tetherlm.models.io.adapters import Lora, add_lora, saved_names, without_peft
from tetherlm.models.io.architecture import precisions, text_modules
from tetherlm.models.io.loaders import FromCheckpoint, LoadOptions, Pretrained
from tetherlm.models.io.repository import Repository
from tetherlm.models.io.source import ModelSource

log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    """`masters` are the trained weights in float32, by name: the model's own where it computes in float32.

    For sharding they are left as they are stored, so that the processes of a machine share them. If
    `module` is only an outline, `stored` has all its real weights.
    """

    module: nn.Module
    masters: dict[str, Tensor]
    fingerprint: str
    stored: dict[str, Tensor]


def load_for_use(
    source: ModelSource, dtype: torch.dtype, device: torch.device, four_bit: bool = False
) -> nn.Module:
    module = source.load(dtype, device=device, four_bit=four_bit, in_place=False)
    quantising.prepare_layers(module, dtype)
    return _to_device(module.requires_grad_(False), dtype, device)


def load_for_training(
    source: ModelSource, options: LoadOptions, lora: Lora, for_sharding: bool = False, outline: bool = False
) -> LoadedModel:
    """`options.dtype` is the compute precision.

    In an `outline`, all layers of one shape share the first one's weights. It takes little memory, and runs
    the same code as the model, so it serves the load check and the memory plan.
    """
    dtype, adapts = options.dtype or torch.float32, bool(lora.rank or source.is_adapter)
    if lora.rank and not source.is_adapter and isinstance(source.loader, FromCheckpoint):
        raise InputError(
            f"An adapter needs a base that stays, and {source.name} is a checkpoint. Make a model of it "
            "first, with `tetherlm merge`."
        )
    stored = None if for_sharding and dtype != torch.float32 else torch.float32
    module = source.load(**options._replace(dtype=dtype if adapts else stored)._asdict())
    quantising.prepare_layers(module, dtype)
    if quantising.is_quantised(module) and (for_sharding or not adapts):
        fix = "Drop --shard, or give its 16-bit original" if adapts else "Set --lora-r, such as 16"
        raise InputError(
            f"This model is in 4 or 8 bits, so it trains only under an adapter, unsharded. {fix}."
        )
    fingerprint = source.fingerprint(module)
    if source.is_adapter:
        _continue_adapter(module, lora)
    elif lora.rank:
        module = add_lora(module, *lora, everywhere=options.causal_class)
    trained = _trained_weights(module, options.causal_class)
    masters: dict[str, Tensor] = {}
    types = precisions(without_peft(module), dtype)
    for name, weight in trained.items():
        if not for_sharding:
            # A copy, since a loaded weight may be a mapping of its file.
            weight.data = weight.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        masters[name] = weight if types[weight] == torch.float32 else weight.data
    if not outline:
        return LoadedModel(_to_device(module, dtype, options.device), masters, fingerprint, {})
    real = {name: weight.data for name, weight in module.named_parameters()}
    module = _to_device(module, dtype, options.device, outline)
    return LoadedModel(module, {name: real[name] for name in masters}, fingerprint, real)


def read_weights(
    folder: Path, like: nn.Module, trust_remote_code: bool, causal_class: bool
) -> dict[str, Tensor]:
    """What was saved of the model `like`, by its names. Of an adapter, the base is not loaded."""
    if without_peft(like) is like:
        loader = Pretrained(str(folder), trust_remote_code)
        return dict(loader.load(LoadOptions(None, causal_class=causal_class)).named_parameters())
    with Repository(str(folder)).explained():
        saved = load_file(folder / stored_adapter.WEIGHTS)
    return {name: saved[key] for name, key in saved_names(like).items() if key in saved}


def _trained_weights(module: nn.Module, everywhere: bool) -> dict[str, nn.Parameter]:
    """Not those of a vision tower, which no text reaches, and which weight decay would wear down."""
    stock = without_peft(module)
    of_text = {weight for part in text_modules(stock) for weight in part.parameters(recurse=False)}
    trained = {
        name: weight
        for name, weight in module.named_parameters()
        if weight.requires_grad and (everywhere or weight in of_text)
    }
    if not trained:
        raise InputError(
            "Every weight of this model is frozen. Call model.requires_grad_(True), load its adapter with "
            "is_trainable=True, or set lora_r."
        )
    if stock is module:
        for name, weight in module.named_parameters():
            weight.requires_grad_(name in trained)
    return trained


def _continue_adapter(module: nn.Module, lora: Lora) -> None:
    if not hasattr(module, "active_peft_config"):
        raise InputError(
            "This model has adapter layers inside it, but is not a PeftModel. Pass the adapter's folder as "
            "the model, or load the base model again."
        )
    rank = getattr(module.active_peft_config, "r", None)
    if lora.rank not in (0, rank) or lora.targets:
        raise InputError(
            f"This model has an adapter of rank {rank}, and training goes on with that one. Drop the LoRA "
            "settings, or for a new adapter fold this one in first with `tetherlm merge`."
        )
    log.info(
        "Training goes on with the model's own adapter. To train every weight, `tetherlm merge` it first."
    )


def _to_device(
    module: nn.Module, dtype: torch.dtype, device: torch.device, outline: bool = False
) -> nn.Module:
    stock, moved = without_peft(module), dict[object, Tensor]()
    types = precisions(stock, dtype)
    try:
        # Only the weights: buffers such as rotary frequencies keep their precision.
        for name, weight in stock.named_parameters():
            role = (re.sub(r"\.\d+\.", ".", name, count=1), weight.shape) if outline else name
            if role not in moved:
                moved[role] = weight.data.to(device, types[weight])
            weight.data = moved[role]
        for buffer in module.buffers():
            buffer.data = buffer.data.to(device)
    except torch.OutOfMemoryError:
        raise InputError(
            f"The model's weights alone do not fit in the free memory of {device}. "
            "Use a smaller model, a larger GPU, or --device cpu."
        ) from None
    return module
