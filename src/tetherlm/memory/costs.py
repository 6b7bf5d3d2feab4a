"""What a token, a prompt and a completion cost in bytes, for the memory plan."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tetherlm.memory.plan import Workload
from tetherlm.models.forward.check import probe_episodes
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.tree_layout import padding_tokens
from tetherlm.ngram import NgramModel
from tetherlm.ops.attention import BLOCK_QUERIES
from tetherlm.ops.backend import PYTORCH
from tetherlm.ops.head import TILE_COLUMNS
from tetherlm.ops.native.attention import gradient_copies

# A float32 logit and the temporaries made from it.
LOGIT_BYTES = 20
# The sampling kernel makes none, but greedy decoding makes two.
_KERNEL_LOGIT_BYTES = 10
# Allocators round sizes up and leave gaps.
FRAGMENTATION = {"cpu": 1.3, "cuda": 1.15}
# Recurrent layers work in chunks of about this many tokens, so a shorter trial would mostly measure padding.
_CHUNK = 64


@dataclass(frozen=True)
class Footprint:
    """What is measured once, so that planning again needs neither a pass nor the weights."""

    trains: bool
    saved_bytes_per_token: int
    width: int
    reference_token: int

    @classmethod
    def of(
        cls, model: LanguageModel, trains: bool, workload: Workload, reference_token: int = 0
    ) -> "Footprint":
        width = model.stock.get_input_embeddings().weight.shape[1]
        return cls(trains, _saved_bytes_per_token(model, workload), width, reference_token)


@dataclass(frozen=True)
class Costs:
    # In a rollout: a prompt, and one completion of it.
    prompt_slot: int
    slot: int
    # A token of a pass: without gradients, with them, and with activation checkpointing.
    forward_token: int
    token: int
    checkpointed_token: int
    # The optional copy of a token's logits, or 0 where it gains nothing.
    kept_logits: int


def costs_of(model: LanguageModel, footprint: Footprint, workload: Workload) -> Costs:
    config, route, kind = model.config, model.route, model.device.type
    layers, itemsize = max(1, len(model.layers)), model.dtype.itemsize
    width = footprint.width
    longest = workload.prompt_length + workload.completion_length
    attends = not isinstance(model.stock, NgramModel)
    heads = getattr(config, "num_attention_heads", 1)

    activations = max(footprint.saved_bytes_per_token, 16 * layers * width * itemsize)
    block = 0
    if attends and not route.fast:
        activations += layers * heads * longest * 12  # Every score is kept.
    elif attends and route.backend.tree_attention is PYTORCH.tree_attention:
        # One block's scores and their temporaries exist at a time, and a token may add a key to them.
        block = 16 * heads * BLOCK_QUERIES[kind] + 5 * min(longest, workload.completion_length + 256)
    elif route.native and route.attention:
        block = max(
            4 * gradient_copies(one.key_heads) * one.key_heads * (one.key_width + one.value_width)
            for one in route.attention
        )
    head = TILE_COLUMNS * LOGIT_BYTES + 12 * width if route.fast else config.vocab_size * LOGIT_BYTES
    one_layer = 2 * activations // layers + block
    forward = one_layer + head
    token = activations + forward if footprint.trains else forward
    checkpointed = layers * width * itemsize + one_layer // 2 + forward

    prompt_slot = slot = 0
    if workload.samples:
        by_kernel = route.backend.sample is not PYTORCH.sample
        slot = config.vocab_size * (_KERNEL_LOGIT_BYTES if by_kernel else LOGIT_BYTES) * (1 + route.graphs)
        if route.fast:
            cached, state = cache_bytes_per_token(model), _state_bytes(model)
            prompt_slot = workload.prompt_length * cached + state
            slot += workload.completion_length * cached + state + 4 * state // max(1, len(route.states))
        elif attends:
            slot += longest * 4 * layers * width * itemsize + workload.prompt_length * one_layer

    per_token = forward, token, min(token, checkpointed) if model.layers else token
    reference = footprint.reference_token / FRAGMENTATION[kind]
    sizes = (
        prompt_slot,
        slot,
        *(size + (reference or forward) if workload.exact_kl else max(size, reference) for size in per_token),
    )
    may_keep = kind == "cpu" and route.fast and footprint.trains and not workload.exact_kl
    kept_logits = config.vocab_size * itemsize * may_keep
    return Costs(*(math.ceil(size * FRAGMENTATION[kind]) for size in (*sizes, kept_logits)))


def forward_token_bytes(model: LanguageModel, workload: Workload) -> int:
    """For a model that is not trained. To be measured, it is given an input that asks for a gradient."""
    with model.stock.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.requires_grad_()):
        return costs_of(model, Footprint.of(model, False, workload), workload).forward_token


def cache_bytes_per_token(model: LanguageModel) -> int:
    layers = (layer for layer in model.route.attention if layer.keys_of is None)
    return sum(one.key_heads * (one.key_width + one.value_width) for one in layers) * model.dtype.itemsize


def _state_bytes(model: LanguageModel) -> int:
    return sum(
        shape.numel() * dtype.itemsize for layer in model.route.states for shape, dtype in layer.values()
    )


def _saved_bytes_per_token(model: LanguageModel, workload: Workload) -> int:
    """What the forward pass keeps for backward, measured, since architectures differ several times over."""
    weights = {StorageWeakRef(weight.untyped_storage()) for weight in model.module.parameters()}
    saved: dict[StorageWeakRef, int] = {}

    def note(tensor: Tensor) -> None:
        saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    lengths = (min(length, _CHUNK) for length in (workload.prompt_length, workload.completion_length))
    episodes = probe_episodes(model, [[*lengths, 2] if model.route.states else [12, 5]])
    eager = LanguageModel(model.module, replace(model.route, compiled=False))
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        eager.head_inputs(episodes)
    tokens = model.computed_tokens(episodes)
    tokens += padding_tokens(tokens, model.route.backend, model.device)
    return sum(size for storage, size in saved.items() if storage not in weights) // tokens
