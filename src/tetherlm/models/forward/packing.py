"""Weights copied once a rollout into oneDNN's own order, with those that read the same input joined."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tetherlm.models.forward.cpu_layers import Linear
from tetherlm.ops.linear import pack, packed_linear

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@dataclass
class _Product:
    """Its first layer computes the results of all, and keeps the others' until they are asked for."""

    layers: list[nn.Linear]
    weight: Tensor
    bias: Tensor | None
    inputs: Tensor | None = None
    results: dict[nn.Module, Tensor] = field(default_factory=dict)


class PackedWeights:
    """Called with a layer and its input, it gives the layer's output, or None for a layer that it lacks."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, rows: int) -> None:
        self._products: dict[nn.Module, _Product] = {}
        for layers in _joined_layers(model):
            weight = (
                torch.cat([layer.weight for layer in layers]) if layers[1:] else layers[0].weight.detach()
            )
            bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
            self._products |= dict.fromkeys(layers, _Product(layers, pack(weight, rows), bias))

    def __call__(self, layer: nn.Module, inputs: Tensor) -> Tensor | None:
        product = self._products.get(layer)
        if product is None or inputs.dtype != product.weight.dtype:
            return None
        if inputs is not product.inputs or layer not in product.results:
            whole = packed_linear(inputs, product.weight, product.bias)
            parts = whole.split([one.out_features for one in product.layers], -1)
            product.inputs, product.results = inputs, dict(zip(product.layers, parts, strict=True))
        result = product.results.pop(layer)
        product.inputs = inputs if product.results else None
        return result.contiguous()


def packed_bytes(model: nn.Module) -> int:
    return sum(layer.weight.nbytes for layers in _joined_layers(model) for layer in layers)


def _joined_layers(model: nn.Module) -> Iterator[list[nn.Linear]]:
    left = {part: None for part in model.modules() if isinstance(part, nn.Linear) and Linear.serves(part)}
    for parent in model.modules():
        for names in _SIBLINGS:
            # An adapter keeps the layer that it wraps as `base_layer`.
            children = (getattr(parent, name, None) for name in names)
            found = (getattr(child, "base_layer", child) for child in children)
            layers = [layer for layer in found if isinstance(layer, nn.Linear) and layer in left]
            if (
                len(layers) == len(names)
                and len({(one.in_features, one.bias is None) for one in layers}) == 1
            ):
                yield layers
                left = {part: None for part in left if part not in layers}
    yield from ([layer] for layer in left)
