"""Loads a model onto its device, and finds the fastest way to run it that is right."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tetherlm.chat.format import ChatFormat
from tetherlm.distributed.devices import choose_dtype
from tetherlm.distributed.world import World
from tetherlm.errors import InputError
from tetherlm.memory.fixed import Machine
from tetherlm.memory.forecast import Tuning, fixes_for, forecast, refuse_what_cannot_fit
from tetherlm.memory.plan import Workload
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.layers import our_forwards
from tetherlm.models.io import quantising
from tetherlm.models.io.adapters import Lora, without_peft
from tetherlm.models.io.loaders import InMemory, LoadOptions, RandomInit
from tetherlm.models.io.loading import load_for_training, load_for_use
from tetherlm.models.io.source import ModelSource
from tetherlm.ngram import NgramModel
from tetherlm.ops.autograd import GRADIENT_BUFFER
from tetherlm.ops.backend import Backend
from tetherlm.ops.linear import HAS_BFLOAT16
from tetherlm.ops.native.backend import CPU
from tetherlm.ops.native.library import CompilerError, library
from tetherlm.rollout.check import choose_route
from tetherlm.settings import ModelOptions, TrainingOptions
from tetherlm.text import first_line
from tetherlm.trainer.resolve_model import stored_start
from tetherlm.trainer.runtime import returning_freed_memory

log = logging.getLogger(__name__)

# Compiling the kernels takes a second or two, which a smaller model would not earn back.
_SMALLEST_FOR_KERNELS = 2**16
# From about here, products take most of a step's time.
_SMALLEST_FOR_BFLOAT16 = 2**25


@dataclass(frozen=True)
class ServerSpec:
    """A vLLM server to sample from. It reads the weights from `folder`, which is ours to empty."""

    url: str = field(repr=False)
    timeout: float
    folder: Path


class ModelSpec(NamedTuple):
    """What to load, and for which work."""

    source: ModelSource
    chat: ChatFormat
    world: World
    # The largest step that is expected. With `open_ended`, it is only a start, and each call may need more.
    workload: Workload
    # The most tokens in any sequence.
    max_length: int
    reference: ModelSource | None = None
    reference_role: str = "reference"
    reference_in_4bit: bool = False
    open_ended: bool = False
    # Compiling does not pay for a few completions.
    compiles: bool = True
    # A model that the caller has loaded is trained itself, not a copy of it.
    in_place: bool = True
    # A new adapter also trains the embedding and output rows of these tokens.
    lora_tokens: Sequence[int] = ()
    server: ServerSpec | None = None
    # These two are as a run that resumes has stored them.
    causal_class: bool = False
    stored_plan: Mapping[str, object] | None = None


class TrainableModel(NamedTuple):
    """`masters` are the trained weights in float32, and `start` is what a checkpoint says of the others."""

    model: LanguageModel
    masters: dict[str, Tensor]
    start: dict[str, object]
    fingerprint: str
    # The real weights, if `model` is only an outline.
    stored: dict[str, Tensor]


def load_frozen(
    stack: ExitStack, spec: ModelSpec, options: ModelOptions, four_bit: bool = False
) -> LanguageModel:
    """A model that only samples and scores. It is refused, before loading, if it cannot fit."""
    device = spec.world.device
    machine = Machine(device.type, choose_dtype(options.dtype, device))
    tuning, budget = Tuning(None, four_bit=four_bit), getattr(options, "memory", None)
    _refuse_from_shapes(spec.source, tuning, spec.workload, machine, device, budget)
    with returning_freed_memory():
        module = load_for_use(spec.source, machine.dtype, device, four_bit)
    return prepare_model(stack, module, spec.max_length, spec.compiles)


def load_trainable(stack: ExitStack, spec: ModelSpec, options: TrainingOptions) -> TrainableModel:
    """The same for a model that is trained, with its new adapter if it gets one."""
    source, world = spec.source, spec.world
    device, shards = world.device, options.shard and world.size > 1
    if options.shard and not shards:
        log.info("--shard divides the model among the processes that torchrun starts, and there is only one.")
    if shards and isinstance(source.loader, InMemory):
        log.info("With shard, the loaded model is left as it is. The tuned one is what gets saved.")
    given = source.loader.module.parameters() if isinstance(source.loader, InMemory) else ()
    if any(hasattr(weight, GRADIENT_BUFFER) for weight in given):
        raise InputError("Another trainer is training this model. Call its close(), or load the model again.")
    if shards:
        stack.enter_context(returning_freed_memory())
    if options.load_in_4bit and not (options.lora_r or source.is_adapter):
        raise InputError("load_in_4bit (--load-in-4bit) trains only an adapter. Set --lora-r, such as 16.")
    outline = shards and spec.server is not None
    machine = Machine(device.type, choose_dtype(options.dtype, device), world.size, shards, outline)
    lora = Lora(
        options.lora_r, options.lora_alpha, options.lora_target_modules, options.seed, spec.lora_tokens
    )
    tuning = Tuning(source.loader.adapter_rank or lora.rank, lora.targets, options.load_in_4bit)
    world.everywhere(
        lambda: _refuse_from_shapes(source, tuning, spec.workload, machine, device, options.memory)
    )

    in_place = spec.in_place and not shards
    loading = LoadOptions(machine.dtype, device, options.load_in_4bit, False, in_place, spec.causal_class)
    with returning_freed_memory():
        loaded = load_for_training(source, loading, lora, shards, outline)
    model = prepare_model(stack, loaded.module, spec.max_length)
    is_large = sum(weight.numel() for weight in loaded.module.parameters()) >= _SMALLEST_FOR_BFLOAT16
    if HAS_BFLOAT16 and is_large and device.type == "cpu" and options.dtype == "auto":
        log.info("This processor multiplies faster in bfloat16. For that, pass --dtype bfloat16.")
    # A new model's weights follow from its settings, but differ by rounding between processors.
    fingerprint = "ngram" if isinstance(source.loader, RandomInit) else loaded.fingerprint
    start = stored_start(source, loaded.module, lora, loading)
    return TrainableModel(model, loaded.masters, start, fingerprint, loaded.stored)


def prepare_model(stack: ExitStack, module: nn.Module, longest: int, compiling: bool = True) -> LanguageModel:
    """For sequences of up to `longest` tokens. The module is stock again when `stack` closes."""
    stack.enter_context(our_forwards(module))
    if not next(module.parameters()).is_cuda:
        return LanguageModel(module, choose_route(module, longest, _cpu_kernels(module)))
    return LanguageModel(module, choose_route(module, longest, _gpu_kernels(), compiling, graphs=True))


def _refuse_from_shapes(
    source: ModelSource,
    tuning: Tuning,
    workload: Workload,
    machine: Machine,
    device: torch.device,
    budget: int | None,
) -> None:
    four_bit = (
        tuning.four_bit or source.loader.four_bit or quantising.stored_method(source.config) == "bitsandbytes"
    )
    given = list(source.loader.module.parameters()) if isinstance(source.loader, InMemory) else []
    if tuning.rank == 0 and not all(weight.requires_grad for weight in given):
        tuning = Tuning(None)  # The planner counts what is trained, once it has the model.
    needs = forecast(source.skeleton(), tuning._replace(four_bit=four_bit), workload, machine)
    is_ngram = source.config.model_type == NgramModel.config_class.model_type
    fixes = fixes_for(tuning.rank == 0 and not is_ngram, workload, machine)
    fixes += ["lower --lora-r"] * ((tuning.rank or 0) > 64) + ["load it in 4 bits (--load-in-4bit)"] * bool(
        tuning.rank and not four_bit
    )
    fixes += ["lower --width or --context"] * isinstance(source.loader, RandomInit)
    refuse_what_cannot_fit(needs, device, budget, fixes, any(weight.device == device for weight in given))


def _gpu_kernels() -> Backend | None:
    try:
        from tetherlm.ops.kernels import GPU
    except ImportError as error:
        log.warning("Running without kernels, which is slower: %s.", error)
        return None
    return GPU


def _cpu_kernels(module: nn.Module) -> Backend | None:
    is_small = sum(weight.numel() for weight in module.parameters()) < _SMALLEST_FOR_KERNELS
    if is_small or isinstance(module, NgramModel):
        return None
    try:
        library(without_peft(module).get_input_embeddings().weight.dtype)
        library(torch.float32)  # Attention over a tree is always in float32.
    except CompilerError as error:
        log.info(
            "With a C compiler that has OpenMP, such as gcc, this would be faster. It failed: %s.",
            first_line(error),
        )
        return None
    return CPU
