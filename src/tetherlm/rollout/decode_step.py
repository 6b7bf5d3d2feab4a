"""One decode step through the model: by the fused kernels if its layers fit them, or by its own forward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tetherlm.models.forward.hook import ForwardPass, UnsupportedModel
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.llama_layers import llama_layers
from tetherlm.ops.decode_attention import DecodeRows
from tetherlm.ops.decode_layers import DecoderLayer, Projection
from tetherlm.rollout.cache import Cache
from tetherlm.rollout.layouts import DecodeLayout


def decode_step(
    model: LanguageModel,
    layers: Sequence[DecoderLayer] | None,
    cache: Cache,
    tokens: Tensor,
    rows: DecodeRows,
) -> Tensor:
    """`(B, H)`: the output layer's input after one more token a row. `layers` is from `llama_layers`."""
    positions, fused = rows.prompt_lengths + rows.places, model.route.backend.decode_layers
    # The fused step includes the attention kernel, and so is given up with it.
    if not (layers and fused and "decode_attention" in model.route.kernels):
        return model.hidden(tokens, positions, DecodeLayout(model, cache, rows))
    decoder = model.stock.get_decoder()
    with ForwardPass(None).running():  # An adapter may train some of the embedding's rows.
        hidden = decoder.embed_tokens(tokens)
    cosines, sines = decoder.rotary_emb(hidden, positions[None])
    return decoder.norm(fused(hidden, cosines[0], sines[0], layers, cache.layers, rows))


@torch.no_grad()
def check_fused_step(model: LanguageModel) -> None:
    """Raises unless the fused kernels match the model's own forward, on a step after prompts of noise."""
    if not (layers := llama_layers(model)):
        return
    generator, cache = torch.Generator().manual_seed(0), Cache(model, 2, 16, 3, 2)
    for part in (part for layer in cache.layers for part in (layer.prompt_keys, layer.prompt_values)):
        part.copy_(torch.randn(part.shape, generator=generator) / 2)
    tokens = torch.randint(min(model.config.vocab_size, 2000), (3,), generator=generator).to(model.device)
    table = [2, 0, 1], [0, 1, 0], [16, 5, 16], [[2, 0], [-1, 1]]
    rows = DecodeRows(*(torch.tensor(part, device=model.device) for part in table))

    # The second layer's keys have been through every kernel. Later ones drift apart by rounding alone.
    def stored(layers: Sequence[DecoderLayer] | None) -> list[Tensor]:
        decode_step(model, layers, cache, tokens, rows)
        return [part.float().clone() for layer in cache.layers[:2] for part in (layer.keys, layer.values)]

    # A new adapter's second matrix is 0, which would hide any fault, so it holds noise for the moment.
    projections = (part for part in layers[0] if isinstance(part, Projection) and part.scaling)
    new = {one.lora_b: one for one in projections if one.lora_b is not None and not one.lora_b.any()}
    try:
        for lora_b, one in new.items():
            size = one.weight.std().item() * (one.depth / one.rank) ** 0.5 / one.scaling
            lora_b.copy_(torch.randn(lora_b.shape, generator=generator) * size)
        pairs = zip(stored(layers), stored(None), strict=True)
    finally:
        for lora_b in new:
            lora_b.zero_()
    for fused, own in pairs:
        if not (error := ((fused - own).norm() / own.norm().clamp(min=1e-12)).item()) <= 0.05:
            raise UnsupportedModel(f"its keys or values differ from the stock forward's by {error:.1%}")
