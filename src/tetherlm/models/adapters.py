"""LoRA adapters, through peft, which is slow to import and so is imported on use."""

from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from tetherlm.errors import InputError


def add_lora(
    module: PreTrainedModel, rank: int, alpha: float, targets: list[str] | None, seed: int
) -> PreTrainedModel:
    """`module` with a new adapter, which starts out changing nothing."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    names = {layer: name for name, layer in module.named_modules()}
    for target in targets or []:
        matches = [layer for layer, name in names.items() if f".{name}".endswith(f".{target}")]
        if not matches and targets != ["all-linear"]:
            linear = {
                name.rpartition(".")[2]
                for layer, name in names.items()
                if isinstance(layer, torch.nn.Linear | Conv1D)
            }
            raise InputError(
                f"lora_target_modules has {target!r}, but the model has no such layer. "
                f"Its linear layers are: {', '.join(sorted(linear))}."
            )
        if _tied_layers(module).intersection(matches):
            raise _tied_error()
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules="all-linear" if targets in (None, ["all-linear"]) else targets,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in names),
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            return get_peft_model(module, config).eval()
        except ValueError as error:
            reason = " ".join(str(error).split())[-200:]
            raise InputError(f"LoRA cannot be added: {reason} Check --lora-target-modules.") from error


def load_adapter(base: PreTrainedModel, name: str) -> PreTrainedModel:
    from huggingface_hub import hf_hub_download
    from peft import PeftModel

    weights = "adapter_model.safetensors"
    # Without this file, peft would unpickle another.
    if not Path(Path(name, weights) if Path(name).is_dir() else hf_hub_download(name, weights)).exists():
        raise InputError(f"The adapter {name!r} has no {weights}. Save it again with a current peft.")
    return PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu")


def without_peft(module: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside, with its adapter's layers still in place."""
    if not hasattr(module, "get_base_model"):
        return module
    if module.active_peft_config.is_prompt_learning:
        raise InputError("This adapter adds virtual tokens, which tetherlm cannot use. Give a LoRA adapter.")
    stock = module.get_base_model()
    if any(hasattr(layer, "base_layer") for layer in _tied_layers(stock)):
        raise _tied_error()
    return stock


def _tied_layers(module: PreTrainedModel) -> set[nn.Module]:
    layers = module.get_input_embeddings(), module.get_output_embeddings()
    return set(layers) if layers[1] is not None and layers[0].weight is layers[1].weight else set()


def _tied_error() -> InputError:
    return InputError(
        "This model's embeddings and output layer share their weights, so an adapter on either could not be "
        "merged without changing the other. Leave both out of the adapter (--lora-target-modules)."
    )
