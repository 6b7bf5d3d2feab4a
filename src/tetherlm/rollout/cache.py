"""The KV cache and recurrent states. Each prompt is stored once, and each completion in its own slot."""

from typing import NamedTuple

import torch

from tetherlm.models.forward.hook import State
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.decode_attention import LayerCache


class LayerStates(NamedTuple):
    """A recurrent layer's state after each prompt, and after each completion's cached tokens."""

    prompt_slots: State
    slots: State


class Cache:
    def __init__(
        self, model: LanguageModel, prompt_slots: int, prompt_length: int, slots: int, length: int
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = model.dtype) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=model.device)

        self.layers: list[LayerCache] = []
        for layer in model.route.attention:
            sizes = [
                (count, layer.key_heads, tokens, width)
                for count, tokens in ((prompt_slots, prompt_length), (slots, length))
                for width in (layer.key_width, layer.value_width)
            ]
            is_own = layer.keys_of is None
            self.layers.append(
                LayerCache(*(zeros(*size) for size in sizes)) if is_own else self.layers[layer.keys_of or 0]
            )
        self.states = [
            LayerStates(
                *(
                    {name: zeros(count, *shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}
                    for count in (prompt_slots, slots)
                )
            )
            for shapes in model.route.states
        ]
        # The output layer's input after each prompt, which gives every completion its first token.
        self.last_hidden = zeros(prompt_slots, model.head.weight.shape[1])
