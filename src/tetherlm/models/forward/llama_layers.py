"""Finds the weights of a Llama-like model for the fused decode step. Other models use their own forward."""

from typing import Any

from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers.activations import SiLUActivation

from tetherlm.models.forward.hook import UnsupportedModel
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.patches import is_unaltered
from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_layers import LARGEST_RANK, DecoderLayer, Projection, RmsNorm

_SOURCES = [
    f"transformers.models.{family}.modeling_{family}"
    for family in ("llama", "ministral", "mistral", "qwen2", "qwen3", "smollm3")
]


def llama_layers(model: LanguageModel) -> list[DecoderLayer] | None:
    """The model's layers, or None if they differ in heads or do more than `ops.decode_layers` describes."""
    decoder = model.stock.get_decoder()
    if type(decoder).__module__ not in _SOURCES or len({shape[:4] for shape in model.route.attention}) > 1:
        return None
    if not all(map(is_unaltered, (decoder, *decoder.layers.modules()))):
        return None
    for weight in decoder.layers.parameters():
        # Quantised and sharded tensors wrap others, and have no plain values of their own.
        if is_traceable_wrapper_subclass(weight) or weight.dtype != model.dtype or not weight.is_contiguous():
            return None
    options = (AttentionOptions(shape.scale, shape.window) for shape in model.route.attention)
    try:
        return list(map(_layer, decoder.layers, options))
    except UnsupportedModel:
        return None


def _layer(layer: Any, options: AttentionOptions) -> DecoderLayer:
    attention, mlp = _stock(_stock(layer).self_attn), _stock(layer.mlp)
    if type(mlp.act_fn) not in (nn.SiLU, SiLUActivation):
        raise UnsupportedModel
    head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
    query_norm, key_norm = (_norm(norm) if norm else RmsNorm() for norm in head_norms)
    return DecoderLayer(
        attention_norm=_norm(layer.input_layernorm),
        query_norm=query_norm,
        key_norm=key_norm,
        mlp_norm=_norm(layer.post_attention_layernorm),
        query=_projection(attention.q_proj),
        key=_projection(attention.k_proj),
        value=_projection(attention.v_proj),
        output=_projection(attention.o_proj),
        gate=_projection(mlp.gate_proj),
        up=_projection(mlp.up_proj),
        down=_projection(mlp.down_proj),
        rotates=bool(getattr(attention, "use_rope", True)),
        options=options,
    )


def _stock(module: nn.Module) -> Any:
    if type(module).__module__ not in _SOURCES:
        raise UnsupportedModel
    return module


def _norm(module: nn.Module) -> RmsNorm:
    norm = _stock(module)
    return RmsNorm(norm.weight, float(norm.variance_epsilon))


def _projection(layer: Any) -> Projection:
    if type(layer) is nn.Linear:
        outputs, depth = layer.weight.shape
        return Projection(layer.weight, layer.bias, None, None, outputs, depth, 0, 0.0)
    is_lora = (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
    if not is_lora or len(layer.active_adapters) != 1:
        raise UnsupportedModel
    [name] = layer.active_adapters
    is_applied = name in layer.lora_A and not (layer.merged or layer.disable_adapters)
    if not is_applied or layer.lora_variant or layer.lora_bias[name] or layer.r[name] > LARGEST_RANK:
        raise UnsupportedModel
    lora_a, lora_b, scaling = layer.lora_A[name].weight, layer.lora_B[name].weight, float(layer.scaling[name])
    base = _projection(layer.base_layer)
    return base._replace(lora_a=lora_a, lora_b=lora_b, rank=len(lora_a), scaling=scaling)
