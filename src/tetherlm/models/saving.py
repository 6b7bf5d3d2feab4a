"""Writing a model, or its adapter, for stock `from_pretrained`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from tetherlm.models.adapters import without_peft


class SideFiles(NamedTuple):
    """What a model's folder holds beside its weights and config."""

    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig


def save_model(
    folder: Path,
    module: PreTrainedModel,
    files: SideFiles,
    dtype: torch.dtype,
    masters: dict[str, Tensor],
) -> None:
    """Writes `module` in `dtype`, with `masters` in place of the weights of the same names."""
    stock = without_peft(module)
    is_adapter = stock is not module
    weights = {
        name: weight for name, weight in module.named_parameters() if name in masters or not is_adapter
    }
    in_use, generation = [weight.data for weight in weights.values()], stock.generation_config
    try:
        for name, weight in weights.items():
            weight.data = masters.get(name, weight).detach().to("cpu", dtype)
        # Published models carry generation settings that transformers loads, but refuses to save.
        stock.generation_config = GenerationConfig()
        with no_progress_bars():
            module.save_pretrained(folder, **({"save_embedding_layers": False} if is_adapter else {}))
    finally:
        stock.generation_config = generation
        for weight, data in zip(weights.values(), in_use, strict=True):
            weight.data = data
    files.generation_config.to_json_file(folder / "generation_config.json")
    files.tokenizer.save_pretrained(folder)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hides transformers' bars for loading and saving, but not the hub's for downloads."""
    shown = transformers_logging._tqdm_active
    transformers_logging._tqdm_active = False
    try:
        yield
    finally:
        transformers_logging._tqdm_active = shown
