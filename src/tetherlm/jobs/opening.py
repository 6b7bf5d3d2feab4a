"""A model on its device, with our forwards on it and its route settled."""

import logging
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tetherlm.distributed.devices import choose_dtype
from tetherlm.models.adapters import without_peft
from tetherlm.models.language_model import LanguageModel
from tetherlm.models.layers import our_forwards
from tetherlm.models.loading import Lora, load_for_training, load_for_use
from tetherlm.models.source import ModelSource
from tetherlm.ngram import NgramModel
from tetherlm.ops.backend import Backend
from tetherlm.ops.native.backend import CPU
from tetherlm.ops.native.library import CompilerError, library
from tetherlm.rollout.check import settle_route
from tetherlm.settings import ModelOptions, RunOptions
from tetherlm.text import first_line
from tetherlm.training.run import Run

log = logging.getLogger(__name__)

_SMALLEST_FOR_KERNELS = 2**19


class Trainable(NamedTuple):
    """`masters` are the trained weights in float32, by name: the model's own where it computes in float32."""

    model: LanguageModel
    masters: dict[str, Tensor]


def open_for_use(
    stack: ExitStack,
    source: ModelSource,
    options: ModelOptions,
    device: torch.device,
    longest: int,
    compiling: bool = True,
) -> LanguageModel:
    return routed(
        stack, load_for_use(source, choose_dtype(options.dtype, device), device), longest, compiling
    )


def open_for_training(
    run: Run, source: ModelSource, options: RunOptions, longest: int, fingerprint: str | None = None
) -> Trainable:
    """Refuses to resume another model's run. `fingerprint` stands in for that of a new model's weights."""
    run.progress("Loading the model")
    device, lora = (
        run.world.device,
        Lora(options.lora_r, options.lora_alpha, options.lora_target_modules, options.seed),
    )
    loaded = load_for_training(source, choose_dtype(options.dtype, device), device, lora, not options.dry_run)
    run.require_same(model_fingerprint=fingerprint or loaded.fingerprint)
    return Trainable(routed(run.stack, loaded.module, longest), loaded.masters)


def routed(stack: ExitStack, module: nn.Module, longest: int, compiling: bool = True) -> LanguageModel:
    """For sequences of up to `longest` tokens. The module is stock again when `stack` closes."""
    stack.enter_context(our_forwards(module))
    if not next(module.parameters()).is_cuda:
        return LanguageModel(module, settle_route(module, longest, _cpu_kernels(module)))
    return LanguageModel(module, settle_route(module, longest, _gpu_kernels(), compiling, graphs=True))


def _gpu_kernels() -> Backend | None:
    try:
        from tetherlm.ops.kernels import GPU
    except ImportError as error:
        log.warning("Running without kernels, which is slower: %s.", error)
        return None
    return GPU


def _cpu_kernels(module: nn.Module) -> Backend | None:
    """Compiling them takes a second or two, which a very small model would not earn back."""
    if sum(weight.numel() for weight in module.parameters()) < _SMALLEST_FOR_KERNELS or isinstance(
        module, NgramModel
    ):
        return None
    try:
        library(without_peft(module).get_input_embeddings().weight.dtype)
    except CompilerError as error:
        log.info(
            "With a C compiler that has OpenMP, such as gcc, this would be faster. It failed: %s.",
            first_line(error),
        )
        return None
    return CPU
