"""What a job on a model costs in bytes: the fixed parts, and the prices that a plan multiplies."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tetherlm.memory import gauges
from tetherlm.models.check import probe_groups
from tetherlm.models.language_model import LanguageModel
from tetherlm.ngram import NgramModel
from tetherlm.ops.head import TILE_COLUMNS
from tetherlm.rollout.cache import cache_bytes_per_token

# A float32 logit and the temporaries made from it.
LOGIT_BYTES = 20
# The sampling kernel makes none, but greedy decoding makes two.
_KERNEL_LOGIT_BYTES = 10
# Allocators round sizes up and leave gaps, and libraries keep workspaces.
_GAPS = {"cpu": 1.3, "cuda": 1.15}
_WORKSPACES = {"cpu": 2**27, "cuda": 2**29}


class Demand(NamedTuple):
    """The largest step of one process: `groups` prompts with `group_size` completions each."""

    groups: int
    group_size: int
    prompt_length: int
    completion_length: int
    keeps_reference: bool = False
    # Without sampling there is no rollout to plan.
    samples: bool = True


@dataclass(frozen=True)
class Costs:
    fixed: dict[str, int]
    # In a rollout: a prompt, and one completion of it.
    prompt: int
    row: int
    # A scored token: of a short sequence, of the longest, and of the longest with activation checkpointing.
    short_token: int
    token: int
    checkpointed_token: int


def measure_costs(model: LanguageModel, masters: dict[str, Tensor], demand: Demand, processes: int) -> Costs:
    """With no `masters` nothing is trained, and a pass holds only one layer's activations at a time."""
    config, fast, kind = model.config, model.route.fast, model.device.type
    layers, itemsize = max(1, len(model.layers)), model.dtype.itemsize
    vocabulary, width = config.vocab_size, model.stock.get_input_embeddings().weight.shape[1]
    longest = demand.prompt_length + demand.completion_length
    attends = not isinstance(model.stock, NgramModel)

    activations = max(_saved_bytes_per_token(model), 16 * layers * width * itemsize)
    attention = 0
    if attends and (
        not fast or (getattr(config, "attn_logit_softcapping", None) and not model.route.kernels)
    ):
        attention = layers * getattr(config, "num_attention_heads", 1) * longest * 12  # Every score is kept.
    elif attends and not model.route.kernels:
        # Each completion gathers its prompt's keys, for every head on a GPU, and layers share a mask.
        gathered = cache_bytes_per_token(model) if kind == "cpu" else 2 * layers * width * itemsize
        attention = demand.group_size * gathered + 8 * longest
    head = TILE_COLUMNS * LOGIT_BYTES + 12 * width if fast else vocabulary * LOGIT_BYTES
    one_layer = 2 * (activations + attention) // layers
    token = activations + attention + one_layer + head
    checkpointed = layers * width * itemsize + one_layer * 3 // 2 + head
    if not masters:
        token = one_layer + head

    if not demand.samples:
        prompt = row = vocabulary = 0
    elif fast:
        cached = cache_bytes_per_token(model)
        prompt, row = demand.prompt_length * cached, demand.completion_length * cached
    else:
        prompt, row = (
            0,
            attends * (longest * 4 * layers * width * itemsize + demand.prompt_length * one_layer),
        )

    def with_gaps(count: int) -> int:
        return math.ceil(count * _GAPS[kind])

    return Costs(
        _fixed_parts(model, masters, demand, processes),
        with_gaps(prompt),
        with_gaps(row + vocabulary * (_KERNEL_LOGIT_BYTES if model.route.kernels else LOGIT_BYTES)),
        activations + head,
        with_gaps(token),
        with_gaps(min(token, checkpointed) if model.layers else token),
    )


def _fixed_parts(
    model: LanguageModel, masters: dict[str, Tensor], demand: Demand, processes: int
) -> dict[str, int]:
    sizes = [master.numel() for master in masters.values()]
    largest, itemsize = max(sizes, default=0), model.dtype.itemsize
    # On a CPU the first process collects all the moments for a checkpoint.
    with_moments = (
        min(sum(sizes), sum(sizes) // processes + largest) if model.device.type == "cuda" else sum(sizes)
    )
    return {
        "loaded": gauges.in_use(model.device),
        "reference": sum(sizes) * itemsize * demand.keeps_reference,
        "master_weights": sum(master.nbytes for master in masters.values() if master.device != model.device),
        # Tied embeddings get two new gradients before these are added to the kept one.
        "gradients": sum(sizes) * 4 + 2 * largest * itemsize,
        "optimizer": with_moments * 8,
        "workspaces": _WORKSPACES[model.device.type],
    }


def _saved_bytes_per_token(model: LanguageModel) -> int:
    """What the forward pass keeps for backward, measured, since architectures differ several times over."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.module.parameters()}
    saved: dict[int, Any] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    groups = probe_groups(model)
    compiled, model.route.compiled = model.route.compiled, False
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            model.features(groups)
    finally:
        model.route.compiled = compiled
    tokens = sum(model.tokens_in(len(prompt), list(map(len, completions))) for prompt, completions in groups)
    return sum(storage.nbytes() for place, storage in saved.items() if place not in weights) // tokens
