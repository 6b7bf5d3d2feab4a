"""Weights in four bits, through bitsandbytes; and checkpoints in eight, which are widened as they load."""

import copy
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig

from tetherlm.errors import InputError

# A weight's four bits, and its share of the scales.
FOUR_BIT_BYTES = 0.516
_WIDENED = ("fp8", "mxfp4")


def stored_method(config: PreTrainedConfig) -> str | None:
    """How the weights are quantised already, if they are."""
    quantisation = getattr(config, "quantization_config", None)
    fields = quantisation.to_dict() if quantisation and not isinstance(quantisation, dict) else quantisation
    return fields.get("quant_method") if fields else None


def import_bitsandbytes_offline() -> None:
    """Left to peft or transformers, its import would run a kernel from the Hub on some processors."""
    if find_spec("bitsandbytes") and find_spec("kernels"):
        with mock.patch("kernels.get_kernel", return_value=mock.Mock(gemm_4bit_forward=None)):
            import_module("bitsandbytes")


def loading_options(
    config: PreTrainedConfig, four_bit: bool, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """What `from_pretrained` needs for this model."""
    method = stored_method(config)
    if method not in (None, "bitsandbytes") and four_bit:
        raise InputError(f"This model is quantised already, by {method}. Drop --load-in-4bit.")
    if method in _WIDENED:  # Their kernels have no backward pass.
        config = copy.deepcopy(config)
        config.quantization_config["dequantize"] = True
        return {"config": config}
    if not (four_bit or method == "bitsandbytes"):
        return {}
    if not find_spec("bitsandbytes"):
        raise InputError("Weights in 4 bits need bitsandbytes. Install it: pip install 'tetherlm[qlora]'.")
    import_bitsandbytes_offline()
    if method:
        return {"device_map": {"": device}}
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"device_map": {"": device}, "quantization_config": nf4}


def is_quantised(module: nn.Module) -> bool:
    return any(hasattr(weight, "quant_state") or weight.dtype == torch.int8 for weight in module.parameters())


def prepare_layers(module: nn.Module, dtype: torch.dtype) -> None:
    """Refuses eight-bit floats, which mean nothing without their scales."""
    if any(weight.is_floating_point() and weight.itemsize == 1 for weight in module.parameters()):
        raise InputError(
            "This model's weights are 8-bit floats. Give its 16-bit original, or load it with "
            "dequantize=True in its quantization config."
        )
    for layer in module.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # bitsandbytes would reorder the weights, on some processors, into a form with no backward pass.
            vars(layer).update(
                support_avx512bf16_for_cpu=False, compute_dtype=dtype, compute_type_is_set=True
            )
