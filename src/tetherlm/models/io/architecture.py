"""What follows from a model's config and class alone."""

import copy
import re

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

import tetherlm.ngram  # noqa: F401  (registers the n-gram model with the Auto classes)

AutoClass = type[AutoModelForCausalLM]


def is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether a text model sits in it beside others, such as a vision tower."""
    is_listed = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_listed and config.get_text_config() is not config and not config.is_encoder_decoder


def is_causal(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_wrapper(config)


def auto_class(config: PreTrainedConfig, whole: bool = True) -> AutoClass:
    """For some wrappers, the causal class keeps only the text model, under other names."""
    if is_wrapper(config) and (whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def attention_for(config: PreTrainedConfig) -> str | None:
    """The default attention silently leaves out a soft cap."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def from_config(config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    """With random weights, or on the meta device with none."""
    return auto_class(config).from_config(
        copy.deepcopy(config),
        dtype=dtype,
        attn_implementation=attention_for(config),
        trust_remote_code=trust_remote_code,
    )


def context_limit(config: PreTrainedConfig) -> int | None:
    """The most tokens in a sequence, if the model has a limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Model cards add it and leave the limit.
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def text_modules(model: PreTrainedModel) -> set[nn.Module]:
    """Those that text passes through."""
    if not is_wrapper(model.config):
        return set(model.modules())
    return {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}


def precisions(model: PreTrainedModel, dtype: torch.dtype) -> dict[nn.Parameter, torch.dtype]:
    """Each weight's type when the model has `dtype`. It keeps some in float32, such as a router's."""
    kept = "|".join(name.replace("*", ".*") for name in model._get_dtype_plan(dtype)) or "(?!)"

    def of(name: str, weight: nn.Parameter) -> torch.dtype:
        if not weight.is_floating_point() or hasattr(weight, "quant_state"):
            return weight.dtype
        return (
            torch.float32
            if re.search(kept, name.replace(".base_layer", "")) and "lora_" not in name
            else dtype
        )

    return {weight: of(name, weight) for name, weight in model.named_parameters()}
