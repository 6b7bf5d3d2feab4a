"""The interpreter accepts much that the compiler refuses, and knows nothing of a GPU's limits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compile_for(arguments, shared_kib):
    """The kernels that were built, each of which must fit the card."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.ops.kernels.compile_for", *arguments.split()],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in compiled:
        assert kernel["shared_bytes"] <= shared_kib * 1024, kernel
        assert kernel["spilled_bytes"] <= 256, kernel
    return compiled


@pytest.mark.parametrize(
    ("arguments", "shared_kib"), [("90 bfloat16 64", 227), ("86 float32 64 --cap 30", 99)]
)
def test_each_kernel_compiles_once_for_all_lengths_and_fits_the_gpu(arguments, shared_kib):
    compiled = compile_for(arguments, shared_kib)
    names = [kernel["kernel"] for kernel in compiled]
    assert len(names) == len(set(names)) == 6, names
    # Tensor cores would round float32 to TF32.
    assert sum(kernel["tensor_cores"] for kernel in compiled) == (1 if "bfloat16" in arguments else 0)


def test_the_fused_step_with_the_largest_adapter_compiles_once_for_all_batches_and_fits():
    names = [kernel["kernel"] for kernel in compile_for("86 bfloat16 64 --layers 64", 99)]
    # One each for q, k and v, the output, the gate and up, and down.
    assert names.count("_projections") == 4
    assert names.count("_add_norm") == names.count("_position_heads") == 1
