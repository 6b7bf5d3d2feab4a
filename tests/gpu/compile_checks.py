"""What the compilers make of the GPU path for a card. These functions run through `no_driver`:

python -m tests.gpu.no_driver tests.gpu.compile_checks:whole_model 89 bfloat16 256
"""

from unittest import mock

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.multiprocessing.reductions import StorageWeakRef

from tests.gpu.cards import CARDS, CUDA
from tests.gpu.compiled_model import TILE, decode_step, launches_per_layer, on_the_card, skeleton, update
from tests.gpu.compiler import compiling_for
from tetherlm.memory.costs import Footprint
from tetherlm.memory.plan import Workload
from tetherlm.models.forward.check import probe_episodes
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.route import Route
from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.kernels import flex
from tetherlm.ops.tree import Branch, TokenTree

_POINTWISE = "triton_poi", "triton_per", "triton_red"
WORKLOAD = Workload(4, 8, 200, 200)


def attend(dtype, head_width, keys, queries, backward=True):
    """The last `queries` of a sequence's tokens, as when a tool's result is added to a cached episode."""
    whole = TreeMask.of(TokenTree.of([Branch((0,) * keys)]))
    first, end = ((part - keys + queries).clamp(min=0) for part in (whole.first, whole.end))
    inputs = [
        torch.empty(
            count, heads, head_width, dtype=getattr(torch, dtype), device=CUDA, requires_grad=backward
        )
        for count, heads in ((queries, 14), (keys, 2), (keys, 2))
    ]
    with torch.set_grad_enabled(backward):
        mask = TreeMask(first, end, whole.positions, queries)
        output = flex.tree_attention(*inputs, mask, AttentionOptions(head_width**-0.5))
    if backward:
        torch.autograd.grad(output, inputs, torch.empty_like(output))


def _findings(compiler, capability, graphs_at_load):
    return {
        "kernels": sorted({launch.name for launch in compiler.launches if launch.shared_bytes}),
        "shared_kib": max(launch.shared_bytes for launch in compiler.launches) / 1024,
        "card_kib": CARDS[capability].shared_kib,
        "recompiled": compiler.graphs - graphs_at_load,
    }


def attention(capability, dtype, head_width):
    """FlexAttention alone, forward and backward."""
    with compiling_for(capability) as compiler:
        attend(dtype, head_width, 25, 25)
        at_load = compiler.graphs
        attend(dtype, head_width, 7000, 7000)
    return _findings(compiler, capability, at_load)


def whole_model(capability, dtype, head_width, quick=False):
    """The passes of the load check, and then those of a real run, which must compile nothing more.

    To be `quick`, it compiles only passes with gradients, and builds none of Inductor's pointwise kernels.
    """

    def builds(name):
        return not (quick and name.startswith(_POINTWISE))

    module = skeleton(2, dtype, head_width)
    stock = LanguageModel(module, Route())
    probe, real = probe_episodes(stock), probe_episodes(stock, [[200] * 9] * 4)
    with compiling_for(capability, builds) as compiler, on_the_card(module) as model:
        # Models that the fused step does not fit decode through their compiled layers.
        unfused = LanguageModel(module, model.route.switched_off("decode_layers"))

        def passes(episodes, rows):
            update(model, episodes)
            if not quick:
                with torch.no_grad():
                    model.score(episodes, 1.0, TILE)
                decode_step(unfused, rows)()
            decode_step(model, rows)()

        passes(probe, rows=4)
        at_load = compiler.graphs
        passes(real, rows=64)
        update(model, real, checkpointing=True)
        attend(dtype, head_width, keys=3000, queries=40, backward=quick)
        findings = _findings(compiler, capability, at_load)
        with compiler.counting() as launches:
            update(model, real)
        return findings | {
            "pads": sum(launch.name == "constant_pad_nd" for launch in launches),
            "planned_over_true": _planned_bytes(model) / _saved_bytes(model, real),
        }


def _planned_bytes(model):
    with mock.patch("tetherlm.memory.costs.probe_episodes", unset_fake_temporarily()(probe_episodes)):
        return Footprint.of(model, True, WORKLOAD).saved_bytes_per_token


def _saved_bytes(model, episodes):
    """For each token, by layers that are not compiled, as the plan assumes."""
    storages = {}

    def note(tensor):
        storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        LanguageModel(model.module, model.route.switched_off("compiled")).head_inputs(episodes)
    for weight in model.module.parameters():
        storages.pop(StorageWeakRef(weight.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values()) / model.computed_tokens(episodes)


def planted_faults():
    """PyTorch's own tiles for heads 256 wide on an RTX 4090, and code that is compiled for each size."""
    with compiling_for(89) as compiler, torch._dynamo.config.patch(automatic_dynamic_shapes=False):
        with mock.patch.object(flex, "_PAIRS_FOR_DEFAULT_TILES", 0):
            attend("bfloat16", 256, 25, 25, backward=False)
        static = torch.compile(torch.exp, backend="eager")
        static(torch.empty(25, device=CUDA))
        at_load = compiler.graphs
        static(torch.empty(7000, device=CUDA))
    return _findings(compiler, 89, at_load)


def quick():
    """The hardest common card and head."""
    return {
        "model": whole_model(89, "bfloat16", 256, quick=True),
        "planted": planted_faults(),
        "decode": launches_per_layer(),
    }
