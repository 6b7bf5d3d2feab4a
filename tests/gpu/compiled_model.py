"""Qwen2.5-0.5B's layers, compiled for a card. These functions run through `no_driver`:

python -m tests.gpu.no_driver tests.gpu.compiled_model:launches_per_layer
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from benchmarks.step_workloads import QWEN_05B
from tests.gpu.cards import CUDA
from tests.gpu.compiler import compiling_for
from tetherlm.models.forward.check import probe_episodes
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.layers import our_forwards
from tetherlm.models.forward.route import Route
from tetherlm.ops.kernel_check import AttentionShape
from tetherlm.ops.kernels import GPU
from tetherlm.rollout.decoder import Decoder
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

TILE = 2**27


def skeleton(layers, dtype, head_width=64):
    config = replace(QWEN_05B, layers=layers, other_fields={"head_dim": head_width}).config()
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


@contextmanager
def on_the_card(module):
    """A skeleton with fake weights, on the route that the load check gives it on a GPU."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            setattr(
                part, name, torch.nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device=CUDA))
            )
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=CUDA))
    config, width = module.config, module.config.head_dim
    layer = AttentionShape(config.num_attention_heads, config.num_key_value_heads, width, width, width**-0.5)
    route = Route(attention=(layer,) * config.num_hidden_layers, compiled=True).with_kernels(GPU)
    with our_forwards(module):
        yield LanguageModel(module, route)


def update(model, episodes, checkpointing=False):
    logps = model.score(episodes, 1.0, TILE, checkpointing).logps
    torch.autograd.grad(logps.sum(), list(model.module.parameters()))


def decode_step(model, rows):
    """A function that takes one step."""
    decoder = Decoder(model, SamplingParams(256, (1,)), Capacity(rows, 8, 8, 256, 8192))
    return torch.no_grad()(lambda: decoder._step(rows))


def launches_per_layer(work="decode", capability=90, dtype="bfloat16"):
    """The kernels that one more layer adds to a `decode` step of 64 rows, or to an `update`, by name."""
    modules, counts = [skeleton(layers, dtype) for layers in (2, 3)], []
    episodes = probe_episodes(LanguageModel(modules[0], Route()), [[256] * 9] * 4)
    with compiling_for(capability, builds=lambda _: False) as compiler:
        for module in modules:
            with on_the_card(module) as model:
                step = decode_step(model, 64) if work == "decode" else lambda: update(model, episodes)
                step()
                with compiler.counting() as launches:
                    step()
                counts.append(Counter(launch.name for launch in launches))
    return counts[1] - counts[0]
