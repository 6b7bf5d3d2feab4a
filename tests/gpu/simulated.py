"""Puts the stand-in device and its graphs behind `device="cuda"`, with no Hub and with quick kernels."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu.cards import CARDS
from tests.gpu.device import Device
from tests.gpu.replay import Graphs
from tests.ops import plain_layers
from tetherlm.ops import kernels
from tetherlm.ops.backend import PYTORCH

WHOLE_PATH = "fast, kernels, compiled layers, CUDA graphs"
_MEMORY = 2**33


@contextmanager
def simulated_gpu(capability=90, interpreted=False):
    """Yields the `device`, its `graphs`, and the `hub_kernels` that were asked for.

    Triton's interpreter is slow, so unless `interpreted`, each kernel is its plain twin as one launch.
    Nothing is compiled here: `compiler.py` is the stand-in for that.
    """
    device = Device()
    gpu = SimpleNamespace(device=device, graphs=Graphs(device), hub_kernels=[])
    with ExitStack() as stack:
        for patch in (
            *_card(device, capability),
            *_kernels(device, interpreted),
            *_no_hub(gpu.hub_kernels),
            *gpu.graphs.patches(),
            *device.patches(),
        ):
            stack.enter_context(patch)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(device)
        yield gpu


def _card(device, capability):
    answers = CARDS[capability].answers() | {
        "device_count": lambda: 1,
        "synchronize": lambda *_: device.wait(),
        "mem_get_info": lambda *_: (_MEMORY, _MEMORY),
        "memory_reserved": lambda *_: 0,
        "max_memory_reserved": lambda *_: 0,
    }
    ignored = "empty_cache", "set_per_process_memory_fraction", "get_rng_state", "set_rng_state"
    yield mock.patch.multiple(torch.cuda, **answers, **dict.fromkeys(ignored, lambda *_: None))


def _kernels(device, interpreted):
    yield mock.patch.object(kernels.flex, "flex_attention", _dense_attention)
    yield mock.patch.object(InterpretedFunction, "run", device.kernel(InterpretedFunction.run))
    if not interpreted:
        plain = vars(PYTORCH) | {"decode_layers": plain_layers.decode_layers}
        twins = {name: device.kernel(twin) for name, twin in plain.items() if name != "tree_attention"}
        yield mock.patch.object(kernels, "GPU", replace(kernels.GPU, **twins))


def _dense_attention(query, key, value, score_mod, block_mask, scale, **_):
    """What FlexAttention computes. Its own eager form traces each call, which takes seconds."""
    assert block_mask.seq_lengths == (query.shape[2], key.shape[2])
    rows, columns = (torch.arange(length, device=query.device) for length in block_mask.seq_lengths)
    keys, values = (
        part.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value)
    )
    scores = score_mod(query.float() @ keys.mT * scale, None, None, rows[:, None], columns)
    # Not -inf, since a row that only pads may see no key at all.
    scores = scores.masked_fill(~block_mask.mask_mod(None, None, rows[:, None], columns), -1e30)
    return (scores.softmax(3) @ values).to(value.dtype), SimpleNamespace(lse=scores.logsumexp(3))


def _no_hub(asked):
    def refuse(repository):
        asked.append(str(repository))
        raise ConnectionError("A kernel would be downloaded from the Hub.")

    yield mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if find_spec("kernels"):
        yield mock.patch("kernels.LayerRepository.load", refuse)
