"""Writing a model, or its adapter, for stock `from_pretrained`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from tetherlm.errors import RunError
from tetherlm.models.io.adapters import without_peft
from tetherlm.models.io.architecture import precisions
from tetherlm.models.io.repository import WEIGHTS, WEIGHTS_INDEX


class AuxiliaryFiles(NamedTuple):
    """What a model's folder holds beside its weights and config. `copied` has files' contents by name."""

    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig
    copied: Mapping[str, bytes]
    # The starting model's tensors that transformers does not load.
    unused_tensors: Mapping[str, Tensor]
    adapter_holds_embeddings: bool

    def write(self, folder: Path) -> None:
        self.generation_config.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)
        for name, content in self.copied.items():
            (folder / name).write_bytes(content)


def saved_weights(module: PreTrainedModel, files: AuxiliaryFiles) -> dict[str, nn.Parameter]:
    stock = without_peft(module)
    tables = (stock.get_input_embeddings(), stock.get_output_embeddings()) * files.adapter_holds_embeddings
    held = {weight for table in tables for weight in table.parameters()}
    return {
        name: weight
        for name, weight in module.named_parameters()
        if stock is module or weight.requires_grad or weight in held
    }


def save_model(
    folder: Path,
    module: PreTrainedModel,
    files: AuxiliaryFiles,
    dtype: torch.dtype,
    masters: Mapping[str, Tensor],
) -> None:
    """Writes `module` in `dtype`, with `masters` in place of the weights of the same names."""
    stock, weights = without_peft(module), saved_weights(module, files)
    in_use, types = [weight.data for weight in weights.values()], precisions(stock, dtype)
    try:
        for name, weight in weights.items():
            weight.data = _rounded(name, masters.get(name, weight).detach(), types[weight])
        save_tensors(folder, module, None, files.adapter_holds_embeddings)
    finally:
        for weight, data in zip(weights.values(), in_use, strict=True):
            weight.data = data
    files.write(folder)
    _carry_unused(folder, files.unused_tensors)


def save_tensors(
    folder: Path, module: PreTrainedModel, tensors: Mapping[str, Tensor] | None, embeddings: bool = False
) -> None:
    """Writes the config, and `tensors` or else all weights, under the names that a checkpoint has."""
    stock = without_peft(module)
    options = {} if stock is module else {"save_embedding_layers": embeddings}
    if getattr(stock, "is_quantized", None) is False:
        # It was dequantised. transformers 5.17 would undo that as it saves, and not say so in the config.
        vars(stock).pop("_weight_conversions", None)
    # Published models carry generation settings that transformers loads, but refuses to save.
    generation, stock.generation_config = stock.generation_config, GenerationConfig()
    try:
        with no_progress_bars():
            module.save_pretrained(folder, state_dict=tensors, **options)
    finally:
        stock.generation_config = generation


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hides transformers' bars for loading and saving, but not the hub's for downloads."""
    shown = transformers_logging._tqdm_active
    transformers_logging._tqdm_active = False
    try:
        yield
    finally:
        transformers_logging._tqdm_active = shown


def _rounded(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to("cpu", dtype)
    if dtype == torch.float16 and rounded.isinf().any():
        raise RunError(f"The weight {name} is too large for float16. Use --save-dtype bfloat16 or float32.")
    return rounded


def unused_tensors(module: PreTrainedModel, sources: Sequence[Path]) -> dict[str, Tensor]:
    """Those that only other programs use, such as the layer for drafting tokens.

    They are mapped, so they take no memory, and last even if their files are deleted.
    """
    found: dict[str, Tensor] = {}
    patterns = module._keys_to_ignore_on_load_unexpected
    for source in sources if patterns else ():
        with safe_open(source, "pt") as tensors:
            wanted = (key for key in _keys(source) if re.search("|".join(patterns), key))
            found |= {key: tensors.get_tensor(key) for key in wanted}
    return found


def _carry_unused(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Adds them as one more shard."""
    shards = sorted(folder.glob("model*.safetensors"))
    saved = {key for shard in shards for key in _keys(shard)}
    if not (unused := {key: values for key, values in tensors.items() if key not in saved}):
        return
    save_file(unused, extra := folder / "unused", {"format": "pt"})
    weight_map: dict[str, str] = {}
    for number, shard in enumerate([*shards, extra], 1):
        shard = shard.rename(folder / WEIGHTS.replace(".", f"-{number:05d}-of-{len(shards) + 1:05d}."))
        weight_map |= dict.fromkeys(_keys(shard), shard.name)
    size = sum((folder / name).stat().st_size for name in set(weight_map.values()))
    (folder / WEIGHTS_INDEX).write_text(
        json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2)
    )


def _keys(path: Path) -> list[str]:
    with safe_open(path, "pt") as tensors:
        return tensors.keys()
