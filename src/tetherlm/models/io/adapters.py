"""LoRA adapters, through peft, which is slow to import and so is imported on use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tetherlm.errors import InputError
from tetherlm.models.io.architecture import is_wrapper, text_modules
from tetherlm.models.io.quantising import import_bitsandbytes_offline

_ALL = "all-linear"
# What peft calls fused experts' weights, by the names that they had as separate layers.
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


class Lora(NamedTuple):
    """A new adapter. A rank of 0 asks for none. The embedding and output rows of `tokens` train too."""

    rank: int = 0
    alpha: float = 32.0
    targets: list[str] | None = None
    seed: int = 0
    tokens: Sequence[int] = ()


def add_lora(
    module: PreTrainedModel,
    rank: int,
    alpha: float,
    targets: list[str] | None,
    seed: int,
    tokens: Sequence[int] = (),
    everywhere: bool = False,
) -> PreTrainedModel:
    """`module` with a new adapter, which starts out changing nothing. It is on the text model alone."""
    import_bitsandbytes_offline()
    from peft import LoraConfig, get_peft_model

    targets = None if targets == [_ALL] else targets
    reached = set(module.modules()) if everywhere else text_modules(module)
    names = {layer: name for name, layer in module.named_modules()}
    _check_targets(module, {layer: name for layer, name in names.items() if layer in reached}, targets or [])
    excluded = [
        name
        for layer, name in names.items()
        if isinstance(layer, nn.Linear | Conv1D)
        and (layer not in reached or not (targets or _can_adapt(module, name, layer)))
    ]
    # peft ties the output layer's rows itself. A table that has an adapter needs no rows of its own.
    tables = [module.get_input_embeddings(), module.get_output_embeddings()][
        : 1 if _tied_layers(module) else 2
    ]
    adapted = tuple(f".{target}" for target in targets or ())
    rows = {
        names[table]: list(tokens) for table in tables if tokens and not f".{names[table]}".endswith(adapted)
    }
    config = LoraConfig(
        # Given this task, peft's loaders would make the base a causal class, and so drop the wrapper.
        task_type=None if is_wrapper(module.config) and not everywhere else "CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=targets or _ALL,
        exclude_modules=excluded or None,
        trainable_token_indices=rows or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in names),
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        try:
            return get_peft_model(module, config).eval()
        except ValueError as error:
            reason = " ".join(str(error).split())[-200:]
            raise InputError(f"LoRA cannot be added: {reason} Check --lora-target-modules.") from error


def _check_targets(module: PreTrainedModel, names: dict[nn.Module, str], targets: list[str]) -> None:
    has_experts = any(weight.ndim == 3 and "experts" in name for name, weight in module.named_parameters())
    for target in targets:
        matches = [layer for layer, name in names.items() if f".{name}".endswith(f".{target}")]
        if not matches and not (has_experts and target in _EXPERT_LAYERS):
            linear = {
                name.rpartition(".")[2]
                for layer, name in names.items()
                if isinstance(layer, nn.Linear | Conv1D)
            }
            raise InputError(
                f"lora_target_modules has {target!r}, but the model has no such layer. "
                f"Its linear layers are: {', '.join(sorted(linear))}."
            )
        if _tied_layers(module).intersection(matches):
            raise _tied_error()


def _can_adapt(module: PreTrainedModel, name: str, layer: nn.Module) -> bool:
    """Not a router that returns more than its product, nor what peft refuses in a Mamba mixer."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), module, name.rpartition(".")[2])
    except ValueError:
        return False
    return "router" not in type(layer).__name__.lower()


def saved_names(module: nn.Module) -> dict[str, str]:
    """For each weight that a `PeftModel` writes to its adapter's file: its name there, by its name here."""
    from peft import get_peft_model_state_dict

    markers = {name: torch.empty(0) for name in module.state_dict()}
    saved = get_peft_model_state_dict(module, markers, module.active_adapter, save_embedding_layers=False)
    key_of = {marker: key for key, marker in saved.items()}
    return {name: key_of[marker] for name, marker in markers.items() if marker in key_of}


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
    is_tied = layers[1] is not None and not set(layers[0].parameters()).isdisjoint(layers[1].parameters())
    return set(layers) if is_tied else set()


def _tied_error() -> InputError:
    return InputError(
        "This model's embeddings and output layer share their weights, so an adapter on either could not be "
        "merged without changing the other. Leave both out of the adapter (--lora-target-modules)."
    )
