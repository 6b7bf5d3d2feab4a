"""An embedding or output layer of which an adapter trains a few rows (peft's `trainable_token_indices`)."""

from typing import Any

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
        layer: Any = self.module
        [(name, rows)] = layer.trainable_tokens_delta.items()
        table, outputs = layer.base_layer, layer.base_layer(inputs)
        for token, row in zip(layer.token_indices[name], rows.to(outputs.dtype), strict=True):
            if isinstance(table, nn.Embedding):
                scaled = row * getattr(table, "embed_scale", 1)
                outputs = torch.where(inputs[..., None] == token, scaled.to(row.dtype), outputs)
            else:
                outputs[..., token] = inputs @ row + (0 if table.bias is None else table.bias[token])
        return outputs


def plain_layer(layer: Any) -> nn.Linear:
    """The layer under such rows. Their wrapper gives its `weight` with the rows in place."""
    return layer.token_adapter.base_layer if hasattr(layer, "token_adapter") else layer
