"""A model on its device, in the compute precision."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tetherlm.errors import InputError
from tetherlm.models.adapters import add_lora, without_peft
from tetherlm.models.source import ModelSource

log = logging.getLogger(__name__)


class Lora(NamedTuple):
    """A new adapter. A rank of 0 asks for none."""

    rank: int
    alpha: float
    targets: list[str] | None
    seed: int


class Loaded(NamedTuple):
    """`masters` are the trained weights in float32, by name: the model's own where it computes in float32."""

    module: nn.Module
    masters: dict[str, Tensor]
    fingerprint: str


def load_for_use(source: ModelSource, dtype: torch.dtype, device: torch.device) -> nn.Module:
    return _placed(source.load(dtype, in_place=False).requires_grad_(False), dtype, device)


def load_for_training(
    source: ModelSource, dtype: torch.dtype, device: torch.device, lora: Lora, in_place: bool
) -> Loaded:
    """With `in_place`, a model that was given loaded is itself the one that is trained."""
    module = source.load(dtype if lora.rank or source.is_adapter else torch.float32, in_place=in_place)
    fingerprint = source.fingerprint(module)
    if source.is_adapter:
        _continue_adapter(module, lora)
    elif lora.rank:
        module = add_lora(module, *lora)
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
    return Loaded(_placed(module, dtype, device), masters, fingerprint)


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


def _placed(module: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    try:
        # Only the weights: buffers such as rotary frequencies keep their precision.
        for weight in module.parameters():
            weight.data = weight.data.to(device, dtype if weight.is_floating_point() else None)
        module.to(device)
    except torch.OutOfMemoryError:
        raise InputError(
            f"The model's weights alone do not fit in the free memory of {device}. "
            "Use a smaller model, a larger GPU, or --device cpu."
        ) from None
    stock = without_peft(module)
    # transformers chose its Hub kernels while the model was on the CPU, and for inference only.
    if getattr(stock, "use_kernels", False):
        from kernels import Mode

        stock.set_use_kernels(True, mode=Mode.TRAINING)
    return module
