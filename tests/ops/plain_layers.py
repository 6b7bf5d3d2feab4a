"""What `ops.decode_layers` describes, in plain PyTorch and float32."""

import torch
from torch.nn import functional

from tetherlm.ops.decode_attention import decode_attention


def project(inputs, layer):
    result = inputs @ layer.weight.float().T + (0 if layer.bias is None else layer.bias)
    if layer.rank:
        result += layer.scaling * inputs @ layer.lora_a.float().T @ layer.lora_b.float().T
    return result


def normalize(inputs, norm):
    if norm.weight is None:
        return inputs
    return functional.rms_norm(inputs, norm.weight.shape, norm.weight.float(), norm.epsilon)


def decode_layers(hidden, cosines, sines, layers, caches, rows):
    def rotate(heads):
        first, second = heads.chunk(2, -1)
        return heads * cosines[:, None] + torch.cat([-second, first], -1) * sines[:, None]

    dtype, hidden = hidden.dtype, hidden.float()
    for layer, cache in zip(layers, caches, strict=True):
        normed = normalize(hidden, layer.attention_norm)
        query, key, value = (
            project(normed, one).unflatten(1, (-1, cosines.shape[1]))
            for one in (layer.query, layer.key, layer.value)
        )
        query, key = normalize(query, layer.query_norm), normalize(key, layer.key_norm)
        if layer.rotates:
            query, key = rotate(query), rotate(key)
        attended = decode_attention(query, key.to(dtype), value.to(dtype), cache, rows, layer.options)
        hidden = hidden + project(attended.flatten(1).float(), layer.output)
        normed = normalize(hidden, layer.mlp_norm)
        gated = functional.silu(project(normed, layer.gate)) * project(normed, layer.up)
        hidden = hidden + project(gated, layer.down)
    return hidden.to(dtype)
