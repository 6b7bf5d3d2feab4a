"""Proves the GPU path on this machine, offline and on random weights: make gpu-check

It prints one table, which belongs in any report of a GPU problem. Each check has its own process, so one
that fails or hangs does not stop the rest. With --on-cpu everything runs shrunk, and the GPU's code is
compiled for each kind of card, which takes about ten minutes on two cores.
"""

import argparse
import logging
import os
import platform
import random
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import step_trainers, step_workloads
from tests import enumerable, scenarios
from tests.gpu import no_driver
from tests.models.comparing import routed, starts
from tests.ops.kernels.twins import flex_on_any_device
from tests.ops.layer_cases import assert_step_as_plain
from tests.processes import FORKS, kill_at_random
from tests.tiny import tiny_model
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.backend import Backend
from tetherlm.ops.kernel_check import AttentionShape, KernelCheck
from tetherlm.ops.logits import LogitTransform
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity
from tetherlm.text import size_text

# The checks that are not timed run side by side, which hides their compiling. Both parts fit in 8 min.
SECONDS_FOR_CHECKS, SECONDS_FOR_STEPS = 230, 220
WHOLE_PATH = "fast, kernels, compiled layers, CUDA graphs"
QWEN = AttentionShape(14, 2, 64, 64, 0.125)
UNUSUAL = AttentionShape(4, 2, 128, 64, 0.1, window=128, cap=20.0, has_sinks=True)
# A card's default precision gets the whole model, and its other one only attention.
COMPILED = [
    (check, capability, dtype, head_width)
    for check, dtype, capabilities in (
        ("whole_model", "float32", [75]),
        ("whole_model", "bfloat16", [80, 89, 90, 120]),
        ("attention", "bfloat16", [86]),
        ("attention", "float32", [80, 89, 90, 120]),
    )
    for capability in capabilities
    for head_width in (64, 128, 256)
]


class Row(NamedTuple):
    check: str
    passed: bool | None
    measured: str


def kernel(device, folder, name):
    from tetherlm.ops.kernels import GPU

    # Triton's interpreter has no bfloat16, and is slow.
    on_gpu = device == "cuda"
    layers = {QWEN, UNUSUAL} if on_gpu else {UNUSUAL._replace(heads=1, key_heads=1)}
    dtype, vocabulary = (torch.bfloat16, 151_936) if on_gpu else (torch.float32, 300)
    if name == "decode_layers":
        sizes = (896, 4864, 14, 2, 64) if on_gpu else (32, 48, 1, 1, 16)
        assert_step_as_plain(GPU.decode_layers, dtype, [(5, [0, 4]), (2, [1])], sizes, [16] * 7, device)
        return True, "a layer with LoRA and one without are equal to rounding"
    comparison = KernelCheck(frozenset(layers), vocabulary, LogitTransform(), dtype, torch.device(device))
    with flex_on_any_device():
        error = comparison.error(GPU, name)
    return error <= comparison.tolerance, f"worst row off by {error:.1e}; limit {comparison.tolerance}"


def graphs(device, folder):
    if device != "cuda":
        return None, "needs a GPU"
    from tetherlm.ops.kernels import GPU

    model = routed(
        tiny_model(head_dim=64, max_position_embeddings=512).cuda(), kernels=GPU, compiling=True, graphs=True
    )
    eager = LanguageModel(model.module, replace(model.route, compiled=False, graphs=False))
    wanted = starts([list(range(4, 40)) * 8, [5], [6, 7]], 24)
    ours, theirs = (
        Engine(one).begin(SamplingParams(200, (1,)), Capacity(40, 3, 24, 288, 512)).complete(wanted)
        for one in (model, eager)
    )
    # Rounding may turn a rare token, and the rest of its episode with it.
    equal = sum(one.ids == other.ids for one, other in zip(ours, theirs, strict=True))
    return str(model.route) == WHOLE_PATH and equal >= 70, f"{equal} of 72 episodes equal; {model.route}"


def optimum(device, folder):
    reference = enumerable.save_reference(folder / "reference", head_dim=16)
    options = {"device": device, "dtype": "bfloat16", "max_steps": 150, "learning_rate": 7e-3}
    policy = enumerable.train(reference, folder / "run", **options)[1]
    distance = enumerable.distance_from_optimum(policy, enumerable.model(head_dim=16))
    return (
        distance < 0.05,
        f"total variation {distance:.3f}; limit 0.05; {scenarios.record(folder / 'run')['path']}",
    )


def peak_memory(device, folder):
    workload = workload_for(device)
    step_workloads.save_model(workload, folder / "model")
    step_trainers.in_tetherlm(workload, folder, 2, "12GiB" if device == "cuda" else "2GiB")
    stored = scenarios.record(next(folder.glob("tetherlm-*")))
    peak, planned = stored["peak_memory"], stored["plan"]["estimate"]
    retries = sum("Memory ran out" in warning for warning in stored["warnings"])
    sizes = (
        f"peak {size_text(peak)}, planned {size_text(planned)}, budget {size_text(stored['plan']['budget'])}"
    )
    return peak <= planned and not retries, sizes + ", after running out" * bool(retries)


def kill_and_resume(device, folder):
    """Called in the first process, which only starts others."""
    inputs, options = scenarios.make_inputs(folder), {"device": device, "save_steps": 1}
    killed = kill_at_random(
        random.Random(0), inputs, "reuse", folder / "killed", seconds=SECONDS_FOR_CHECKS, **options
    )
    return in_own_process(SECONDS_FOR_CHECKS, _resume_and_compare, inputs, killed, options)


def _resume_and_compare(inputs, killed, options):
    for name in ("killed", "whole"):
        scenarios.train(inputs, "reuse", inputs / name, **options)
    ours, theirs = (scenarios.saved_weights(inputs / name) for name in ("killed", "whole"))
    gap = max((ours[name] - theirs[name]).abs().max().item() for name in theirs)
    return killed and gap == 0, "equal bit for bit" if gap == 0 else f"weights differ by up to {gap:.1e}"


def compiles(check, *case):
    found = no_driver.call(f"tests.gpu.compile_checks:{check}", *case)
    needs, has, recompiled = found["shared_kib"], found["card_kib"], found["recompiled"]
    return 0 < needs <= has and not recompiled, f"{needs:.0f} of {has} KiB shared; {recompiled} recompiled"


def compiled_row(check, capability, dtype, head_width):
    name = f"sm_{capability}, {dtype}, heads of {head_width}: {check.replace('_', ' ')}"
    print(f"Compiling for {name}", file=sys.stderr)
    return attempt(name, compiles, check, capability, dtype, head_width)


def compiled_rows():
    """The first builds the library that the others share. Each takes a core, and a gigabyte or two."""
    rows = [compiled_row(*case) for case in COMPILED[:1]]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as threads:
        return rows + list(threads.map(lambda case: compiled_row(*case), COMPILED[1:]))


def workload_for(device):
    return step_workloads.WORKLOADS["gpu"] if device == "cuda" else step_workloads.WORKLOADS["gpu"].shrunk()


def step_rows(device, folder):
    workload, deadline = workload_for(device), time.monotonic() + SECONDS_FOR_STEPS

    def run(function, *arguments):
        return in_own_process(deadline - time.monotonic(), function, workload, *arguments)

    seconds = {}

    def floor():
        run(step_workloads.save_model, folder / "model")
        seconds["floor"] = sum(step_workloads.floor(workload, *run(step_workloads.machine_limits)))
        return None, f"{seconds['floor']:.3f} s"

    def timed(name, trainer, *setting):
        result = run(step_trainers.measure, trainer, folder, 4, *setting)
        seconds[name] = result["seconds"]
        ratios = [f"{seconds[name] / other:.1f}x {of}" for of, other in seconds.items() if of != name]
        return True, f"{seconds[name]:.3f} s ({', '.join(ratios)}), in {result['peak']:.1f} GiB"

    return [
        attempt("`gpu` step: the floor", floor),
        attempt("`gpu` step: tetherlm", timed, "tetherlm", step_trainers.in_tetherlm, None),
        attempt(
            "`gpu` step: TRL", timed, "TRL", step_trainers.in_trl, 4, step_trainers.fastest_options(workload)
        ),
    ]


def in_own_process(seconds, function, *arguments):
    reader, writer = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=_report, args=(writer, function, arguments))
    process.start()
    writer.close()
    try:
        if not reader.poll(max(0, seconds)):
            raise TimeoutError("out of time")
        result, error = reader.recv()
    except EOFError:
        process.join()
        raise RuntimeError(f"the process died with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if error:
        raise RuntimeError(error)
    return result


def _report(pipe, function, arguments):
    os.dup2(2, 1)  # Only the table goes to standard output.
    logging.getLogger("tetherlm").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    try:
        pipe.send((function(*arguments), None))
    except Exception as error:
        pipe.send((None, f"{type(error).__name__}: {error}"))


def attempt(name, check, *arguments):
    try:
        return Row(name, *check(*arguments))
    except Exception as error:
        return Row(name, False, " ".join(str(error).split())[:300].replace("|", "/"))


def all_rows(device, root):
    def apart(check, *arguments):
        return in_own_process, SECONDS_FOR_CHECKS, check, device, Path(tempfile.mkdtemp(dir=root)), *arguments

    checks = {f"Kernel `{one.name}` against its twin": apart(kernel, one.name) for one in fields(Backend)} | {
        "Graphs against eager decoding": apart(graphs),
        "The closed-form optimum in bfloat16": apart(optimum),
        "Peak memory against the plan": apart(peak_memory),
        "Kill and resume": (kill_and_resume, device, root / "kill"),
    }
    with ThreadPoolExecutor(len(checks) if device == "cuda" else 1) as threads:
        rows = list(threads.map(lambda name: attempt(name, *checks[name]), checks))
    return [*rows, *step_rows(device, root), *(compiled_rows() if device == "cpu" else ())]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on-cpu", action="store_true", help="run shrunk, and compile for each card")
    device = "cpu" if parser.parse_args(arguments).on_cpu else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print("PyTorch finds no CUDA GPU here. To check what needs none: make gpu-check FLAGS=--on-cpu")
        return 2
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        rows = all_rows(device, Path(root))
    machine = (
        f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if device == "cuda" else "CPU, shrunk"
    )
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "trl"))
    print(f"{machine}; Python {platform.python_version()}, {libraries}; {time.monotonic() - started:.0f} s\n")
    print("| Check | Result | Measured |\n|---|---|---|")
    for check, passed, measured in rows:
        print(f"| {check} | { {True: 'ok', False: 'FAILED', None: '-'}[passed] } | {measured} |")
    return int(any(row.passed is False for row in rows))


if __name__ == "__main__":
    # For the checks' processes, which import these libraries anew.
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    if "--on-cpu" in sys.argv:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    sys.exit(main())
