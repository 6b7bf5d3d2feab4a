"""What a job costs under any plan: gradients, optimizer state, the reference and the like."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tetherlm.memory.plan import Workload

# What libraries keep for their own use.
_WORKSPACES = {"cpu": 2**27, "cuda": 2**29}
# Layers are gathered one ahead of their use.
_GATHERED_LAYERS = 2


class Weights(NamedTuple):
    """Counts of a model's weights. `gathered` exist at once in a sharded pass. `outline` has one layer."""

    every: int
    trained: int
    largest_trained: int
    gathered: int
    outline: int

    @classmethod
    def of(cls, module: nn.Module, trained: Collection[str]) -> "Weights":
        sizes = {name: weight.numel() for name, weight in module.named_parameters()}
        layers = (part for part in module.modules() if isinstance(part, GradientCheckpointingLayer))
        of_layers = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
        every, of_trained = sum(sizes.values()), [sizes[name] for name in trained]
        outside, layer = every - sum(of_layers), max(of_layers, default=0)
        gathered = outside + _GATHERED_LAYERS * layer
        # To train a few of the output layer's rows takes a copy of it, and that copy's gradient.
        tables = [size for name, size in sizes.items() if name.endswith("token_adapter.base_layer.weight")]
        return cls(every, sum(of_trained), max([*of_trained, *tables], default=0), gathered, outside + layer)


class Machine(NamedTuple):
    """`kind` is "cpu" or "cuda". With `outline`, no process holds the whole model."""

    kind: str
    dtype: torch.dtype
    processes: int = 1
    shards: bool = False
    outline: bool = False


def fixed_parts(weights: Weights, workload: Workload, machine: Machine) -> dict[str, int]:
    """Beyond one whole model, or its outline, in the compute precision."""
    every, trained, largest, gathered, outline = weights
    itemsize, processes, on_cpu = machine.dtype.itemsize, machine.processes, machine.kind == "cpu"
    others = {
        "rewards": workload.reward_bytes,
        "data": workload.data_bytes * on_cpu,
        # On a GPU that copy is in the host's memory.
        "gradient_copy": trained * 4 * workload.accumulates * on_cpu // (processes if machine.shards else 1),
        "workspaces": _WORKSPACES[machine.kind],
    }
    if machine.shards:
        # The policy's and the reference's, and the gradient with its float32 buffers for the exchange.
        in_a_pass = gathered * itemsize * (1 + workload.keeps_reference) + min(gathered, trained) * (
            itemsize + 8
        )
        return {
            "reference": every * itemsize * workload.keeps_reference // processes,
            "master_weights": (trained * 4 + (every - trained) * itemsize) // processes,
            "gradients": trained * 4 // processes,
            "optimizer": trained * 8 // processes,
            # A pass and a rollout never run together, so the whole model's room serves a pass too.
            "gathered_layers": max(0, in_a_pass - (outline if machine.outline else every) * itemsize),
            **others,
        }
    # On a CPU the first process collects all the moments for a checkpoint.
    with_moments = trained if on_cpu else min(trained, trained // processes + largest)
    return {
        "reference": trained * itemsize * workload.keeps_reference,
        # On a CPU they are part of what was loaded.
        "master_weights": trained * 4 * (itemsize < 4 and not on_cpu),
        # Tied embeddings get two new gradients before these are added to the kept one.
        "gradients": trained * 4 + 2 * largest * itemsize,
        "optimizer": with_moments * 8,
        **others,
    }
