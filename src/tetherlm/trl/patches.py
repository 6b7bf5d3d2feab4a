"""Patches for dropout, the reference and padding, which make TRL's log-probs wrong before any training."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl.trainer import grpo_trainer


def turn_dropout_off(model: torch.nn.Module) -> None:
    """Also zeroes rates that are kept as plain numbers, such as Llama's `attention_dropout`."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
        vars(module).update(dict.fromkeys(_dropout_rates(module), 0.0))


@contextmanager
def config_dropout_off(config: Any) -> Iterator[None]:
    """For models such as Falcon, which read the config as they run. Saved models keep their rates."""
    rates = _dropout_rates(config)
    vars(config).update(dict.fromkeys(rates, 0.0))
    try:
        yield
    finally:
        vars(config).update(rates)


def _dropout_rates(owner: object) -> dict[str, float]:
    return {
        name: rate
        for name, rate in vars(owner).items()
        if isinstance(rate, float) and 0 < rate <= 1 and ("drop" in name or "jitter" in name)
    }


@contextmanager
def reference_copied_from(model: Any) -> Iterator[None]:
    """While a trainer is built for a loaded `model`, its reference is a copy of it, not its files."""
    # A name loads the same way twice. Under DeepSpeed ZeRO-3, a process holds only shards to copy.
    if isinstance(model, str) or any(hasattr(weight, "ds_id") for weight in model.parameters()):
        yield
        return
    # TRL has no method for this, and goes on to shard, cast and sync whatever the function returns.
    load = grpo_trainer.create_model_from_path
    grpo_trainer.create_model_from_path = lambda *_, **__: copy.deepcopy(model).eval()
    try:
        yield
    finally:
        grpo_trainer.create_model_from_path = load


def padding_shifts_positions(model: Any) -> bool:
    """Rotary positions are relative, so left padding matters only to the others, such as GPT-2's."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    rotary = getattr(base.config.get_text_config(), "rope_parameters", None)
    return not rotary and "position_ids" in inspect.signature(base.base_model.forward).parameters


def with_positions(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model, given the positions that `generate` gave it: padding is not counted."""

    def forward(**inputs: Any) -> Any:
        return model(**inputs, position_ids=(inputs["attention_mask"].cumsum(1) - 1).clamp(min=0))

    return forward
