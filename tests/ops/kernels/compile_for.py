"""Compiles the kernels for a GPU that need not be present, and prints a line of JSON for each.

    python -m tests.ops.kernels.compile_for 86 bfloat16 64 128 256 [--cap 30] [--layers RANK]

The real launchers are called, so each kernel is specialised just as it would be on the GPU.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.ops.layer_cases import random_layer
from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.kernels import GPU
from tetherlm.ops.logits import LogitTransform


def compile_instead_of_launching(capability):
    """Returns a dict that gains an entry for each distinct kernel that is then launched."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def launch_all(dtype, width, cap, count):
    """Every length and batch size is `count` or follows from it."""
    sinks = None if cap is None else torch.empty(14, dtype=dtype)
    options, transform = (
        AttentionOptions(0.1, count if count > 1 else None, cap, sinks),
        LogitTransform(cap=cap),
    )
    numbers = torch.zeros(count + 1, dtype=torch.int64)[count % 2 :][:count]  # Not always aligned.
    cache = LayerCache(*(torch.empty(size, 2, count, width, dtype=dtype) for size in (1, 1, count, count)))
    new = (torch.empty(count, heads, width, dtype=dtype) for heads in (14, 2, 2))
    GPU.decode_attention(*new, cache, DecodeRows(numbers, numbers, numbers, numbers[None]), options)

    GPU.sample(torch.empty(count, 4096, dtype=dtype), numbers, numbers, transform)
    tile = torch.empty(count, 128 * count, dtype=dtype)
    GPU.tile_gradient(tile, numbers, *GPU.tile_sums(tile, numbers, transform)[:2], transform)


def launch_layers(dtype, width, rank, count):
    """One layer of a fused step. With a `rank`, it has LoRA, biases and q and k norms."""
    layer = random_layer(dtype, (256, 384, 14, 2, width), [rank] * 7, variant=bool(rank))
    numbers, angles = torch.zeros(count, dtype=torch.int64), torch.empty(count, width, dtype=dtype)
    cache = LayerCache(*(torch.empty(size, 2, count, width, dtype=dtype) for size in (1, 1, count, count)))
    rows = DecodeRows(numbers, numbers, numbers, numbers[None])
    GPU.decode_layers(torch.empty(count, 256, dtype=dtype), angles, angles, [layer], [cache], rows)


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.", kernel.asm["ptx"])),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("dtype", choices=["bfloat16", "float32"])
    parser.add_argument("widths", type=int, nargs="+")
    parser.add_argument("--cap", type=float)
    parser.add_argument("--layers", type=int, metavar="RANK", help="the fused step instead; 0 has no LoRA")
    arguments = parser.parse_args()
    compiled = compile_instead_of_launching(arguments.capability)
    for width in arguments.widths:
        known = len(compiled)
        # Triton specialises on integers that are 1 or divide by 16, unless it is told not to.
        for count in (1, 16, 131):
            if arguments.layers is None:
                launch_all(getattr(torch, arguments.dtype), width, arguments.cap, count)
            else:
                launch_layers(getattr(torch, arguments.dtype), width, arguments.layers, count)
        for kernel in list(compiled.values())[known:]:
            print(json.dumps({"width": width, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main()
