"""A job's memory, from its model's shapes alone, so that one too large is refused before it allocates."""

import math
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from tetherlm.errors import InputError
from tetherlm.memory import gauges
from tetherlm.memory.costs import FRAGMENTATION, LOGIT_BYTES
from tetherlm.memory.fixed import Machine, Weights, fixed_parts
from tetherlm.memory.plan import Workload
from tetherlm.models.io.architecture import text_modules
from tetherlm.models.io.quantising import FOUR_BIT_BYTES
from tetherlm.text import size_text

# The libraries that loading imports, and what the load check leaves behind.
_AFTER_LOADING = 2**27
# Of a layer's products, their temporaries, and their gradients.
_COPIES_OF_A_LAYER = 6


class Tuning(NamedTuple):
    """A `rank` of 0 trains every weight, and None trains nothing. `targets` limit an adapter's layers."""

    rank: int | None
    targets: list[str] | None = None
    four_bit: bool = False


class Forecast(NamedTuple):
    """In bytes. No plan is under `certain`, and the smallest should be under `ample`."""

    certain: int
    ample: int
    whole_model: int


def forecast(skeleton: PreTrainedModel, tuning: Tuning, workload: Workload, machine: Machine) -> Forecast:
    of_text, head = text_modules(skeleton), skeleton.get_output_embeddings()
    linear = {
        name: layer.weight.shape
        for name, layer in skeleton.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer in of_text and layer is not head
    }
    own = {weight for part in of_text for weight in part.parameters(recurse=False)}
    trained = [name for name, weight in skeleton.named_parameters() if weight in own and tuning.rank == 0]
    weights, itemsize = Weights.of(skeleton, trained), machine.dtype.itemsize
    if tuning.rank:
        suffixes = tuple(tuning.targets or [""]) if tuning.targets != ["all-linear"] else ("",)
        added = tuning.rank * sum(sum(shape) for name, shape in linear.items() if name.endswith(suffixes))
        weights = weights._replace(every=weights.every + added, trained=added)
    quantised = sum(shape.numel() for shape in linear.values()) * tuning.four_bit
    whole = int((weights.every - quantised) * itemsize + quantised * FOUR_BIT_BYTES)
    if machine.outline:
        whole = weights.outline * itemsize
    masters_on_cpu = weights.trained * 4 * (itemsize < 4 and machine.kind == "cpu" and not machine.shards)
    fixed = whole + masters_on_cpu + sum(fixed_parts(weights, workload, machine).values())

    layers = max(1, sum(isinstance(part, GradientCheckpointingLayer) for part in of_text))
    width, tokens = (
        skeleton.get_input_embeddings().weight.shape[1],
        workload.prompt_length + workload.completion_length,
    )
    kept = tokens * layers * width * itemsize  # Each layer's input, even with checkpointing.
    one_layer = max(16 * width, sum(map(sum, linear.values())) // layers) * itemsize
    passing = tokens * (_COPIES_OF_A_LAYER * one_layer + 2**14) + 2 * kept * workload.samples
    widened = 2 * itemsize * max((shape.numel() for shape in linear.values()), default=0) * tuning.four_bit
    varying = FRAGMENTATION[machine.kind] * (kept + passing) + 2**19 * LOGIT_BYTES + widened
    return Forecast(fixed + kept * bool(weights.trained), int(fixed + varying + _AFTER_LOADING), whole)


def refuse_what_cannot_fit(
    needs: Forecast, device: torch.device, budget: int | None, fixes: list[str], has_weights: bool
) -> None:
    """`has_weights` says that the whole model is in this device's memory already."""
    used = gauges.in_use(device) - needs.whole_model * has_weights
    usable = min(budget or math.inf, gauges.possible(device))
    if used + needs.certain > usable:
        raise refusal(int(usable), usable == budget, used + needs.ample, fixes)


def refusal(usable: int, by_budget: bool, needed: int, fixes: list[str]) -> InputError:
    # Rounded up, since what is in use differs a little from one start to the next.
    least = math.ceil(needed * 1.03 / 2**24) * 16
    limit = f"--memory is {size_text(usable)}" if by_budget else f"Only {size_text(usable)} is free"
    return InputError(
        f"{limit}, and this job needs about {least}MiB. Give it that much (--memory {least}MiB), or "
        f"{', '.join([*fixes, 'use fewer or shorter sequences'])}, or a smaller model."
    )


def fixes_for(trains_all: bool, workload: Workload, machine: Machine) -> list[str]:
    fixes = ["train an adapter (--lora-r 16)"] * trains_all
    fixes += ["keep no reference (--beta 0, or for a Trainer reference=False)"] * (
        trains_all and workload.keeps_reference
    )
    if machine.shards:
        whole = " (but each must hold one whole model, unless a vLLM server samples)" * (not machine.outline)
        return [*fixes, f"use more processes{whole}"]
    return fixes + ["divide the model among the processes (--shard)"] * (trains_all and machine.processes > 1)
