"""A model on its device, in the compute precision."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tetherlm.distributed.devices import choose_dtype
from tetherlm.errors import InputError
from tetherlm.models.adapters import add_lora
from tetherlm.models.language_model import LanguageModel
from tetherlm.models.source import ModelSource
from tetherlm.settings import ModelOptions, RunOptions

log = logging.getLogger(__name__)


class Trainable(NamedTuple):
    """`masters` are the trained weights in float32, by name: the model's own where it computes in float32."""

    model: LanguageModel
    masters: dict[str, Tensor]
    fingerprint: str


def load_for_use(source: ModelSource, options: ModelOptions, device: torch.device) -> LanguageModel:
    dtype = choose_dtype(options.dtype, device)
    return _placed(source.load(dtype, in_place=False).requires_grad_(False), dtype, device)


def load_for_training(source: ModelSource, options: RunOptions, device: torch.device) -> Trainable:
    dtype = choose_dtype(options.dtype, device)
    stored_as = dtype if options.lora_r or source.is_adapter else torch.float32
    module = source.load(stored_as, in_place=not options.dry_run)
    fingerprint = source.fingerprint(module)
    if source.is_adapter:
        _continue_adapter(module, options)
    elif options.lora_r:
        module = add_lora(
            module, options.lora_r, options.lora_alpha, options.lora_target_modules, options.seed
        )
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    if not trained:
        raise InputError(
            "Every weight of this model is frozen. Call model.requires_grad_(True), load its adapter with "
            "is_trainable=True, or set lora_r."
        )
    masters: dict[str, Tensor] = {}
    for name, weight in trained.items():
        # A copy, since a loaded weight may be a mapping of its file.
        weight.data = weight.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        masters[name] = weight if dtype == torch.float32 else weight.data
    return Trainable(_placed(module, dtype, device), masters, fingerprint)


def _continue_adapter(module: Any, options: RunOptions) -> None:
    if not hasattr(module, "active_peft_config"):
        raise InputError(
            "This model has adapter layers inside it, but is not a PeftModel. Pass the adapter's folder as "
            "the model, or load the base model again."
        )
    rank = getattr(module.active_peft_config, "r", None)
    if options.lora_r not in (0, rank) or options.lora_target_modules:
        raise InputError(
            f"This model has an adapter of rank {rank}, and training goes on with that one. Drop the LoRA "
            "settings, or for a new adapter fold this one in first with `tetherlm merge`."
        )
    log.info(
        "Training goes on with the model's own adapter. To train every weight, `tetherlm merge` it first."
    )


def _placed(module: Any, dtype: torch.dtype, device: torch.device) -> LanguageModel:
    try:
        # Only the weights: buffers such as rotary frequencies keep their precision.
        for weight in module.parameters():
            weight.data = weight.data.to(device, dtype if weight.is_floating_point() else None)
        return LanguageModel(module.to(device))
    except torch.OutOfMemoryError:
        raise InputError(
            f"The model's weights alone do not fit in the free memory of {device}. "
            "Use a smaller model, a larger GPU, or --device cpu."
        ) from None
