"""An embedding or output layer of which an adapter trains a few rows (peft's `trainable_token_indices`)."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from tetherlm.models.forward.hook import ForwardPass
from tetherlm.models.forward.patches import ForwardPatch


class TrainedTokens(ForwardPatch[nn.Module]):
    """peft's own forward copies the whole table, which would cost more than the rest of a decode step."""

    @staticmethod
    def serves(module: nn.Module) -> bool:
        return len(getattr(module, "trainable_tokens_delta", ())) == 1

    def run(self, running: ForwardPass, inputs: Tensor) -> Tensor:  # type: ignore[override]
        table = self.module.get_submodule("base_layer")
        outputs = table(inputs)
        for token, row in _rows(self.module, outputs.dtype):
            if isinstance(table, nn.Embedding):
                scaled = row * getattr(table, "embed_scale", 1)
                outputs = torch.where(inputs[..., None] == token, scaled.to(row.dtype), outputs)
            else:
                outputs[..., token] = inputs @ row + (
                    0 if table.bias is None else table.get_parameter("bias")[token]
                )
        return outputs


def plain_layer(layer: Any) -> nn.Linear:
    """The layer under such rows, or `layer` itself if it has none."""
    return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer


def full_weight(layer: nn.Module) -> Tensor:
    """With any trained rows in place. peft's own `weight` is the same, but waits for the GPU."""
    if not TrainedTokens.serves(adapter := getattr(layer, "token_adapter", layer)):
        return cast(Tensor, layer.weight)
    weight = plain_layer(layer).weight.clone()
    for token, row in _rows(adapter, weight.dtype):
        weight[token] = row
    return weight


def _rows(adapter: Any, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
    [(name, rows)] = adapter.trainable_tokens_delta.items()
    return zip(adapter.token_indices[name], rows.to(dtype), strict=True)
