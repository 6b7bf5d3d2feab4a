"""Seconds and peak memory of a GRPO step, beside TRL: python benchmarks/grpo_step.py WORKLOAD

Each trainer runs in a fresh process, on the same model and prompts. Times are medians of the steps after the
first, which warms up. Memory is the process's resident peak on a CPU, and the allocator's peak on a GPU.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
from step_trainers import in_tetherlm, in_trl
from step_workloads import WORKLOADS, Workload, floor, machine_limits, save_model

from tetherlm.memory import gauges


def peers(workload: Workload, with_defaults: bool) -> dict[str, tuple[int, dict]]:
    """TRL's settings to try, with the micro-batches of a step."""
    fast = {"activation_checkpointing": False, "model_init_kwargs": {"dtype": workload.dtype}}
    settings = {f"TRL, no checkpointing, {count} micro-batches": (count, fast) for count in (2, 4, 8)}
    if with_defaults:
        settings["TRL, defaults"] = 4, {}
    if workload.device == "cuda" and find_spec("vllm"):
        settings["TRL with vLLM, colocated"] = 4, fast | {"use_vllm": True, "vllm_mode": "colocate"}
    return settings


def measure(trainer, workload: Workload, *arguments) -> dict[str, float]:
    logging.getLogger("tetherlm").setLevel(logging.WARNING)
    first, *rows = trainer(workload, *arguments)
    result = {
        key: median(row[key] for row in rows) for key in ("seconds", "rollout_seconds", "completion_length")
    }
    return result | {
        "peak": gauges.peak(torch.device(workload.device)) / 2**30,
        "first_ended": first["ended"],
        "slowest": max(row["seconds"] for row in rows),
    }


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each trainer")
    parser.add_argument("--memory", help="our budget, such as 12GiB; adds TRL's defaults")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--tiny", action="store_true", help="a toy size on the CPU, to check this script")
    options = parser.parse_args()
    workload = WORKLOADS[options.workload].shrunk() if options.tiny else WORKLOADS[options.workload]
    if workload.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"The workload {options.workload} needs a CUDA GPU.")

    flops, bandwidth = in_fresh_process(machine_limits, workload)
    rollout_floor, update_floor = floor(workload, flops, bandwidth)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{options.workload}: {flops / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s here; {libraries}")
    print(f"Floor: {rollout_floor:.2f} s of rollout and {update_floor:.2f} s of update\n")
    print("| Trainer | Seconds a step (x floor) | Rollout | The rest | Slowest step ", end="")
    print("| Start to step 1's end | Peak GiB | Mean length |")
    print("|---" * 8 + "|")

    contenders = {"tetherlm": (in_tetherlm, options.memory)}
    if not options.alone:
        with_defaults = workload.device == "cuda" or options.memory is not None
        contenders |= {name: (in_trl, *setting) for name, setting in peers(workload, with_defaults).items()}
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(save_model, workload, Path(folder, "model"))
        for name, (trainer, *setting) in contenders.items():
            started = time.time()
            try:
                row = results[name] = in_fresh_process(
                    measure, trainer, workload, Path(folder), options.steps + 1, *setting
                )
            except torch.OutOfMemoryError:
                print(f"| {name} | out of memory |")
                continue
            times = row["seconds"], row["rollout_seconds"], row["seconds"] - row["rollout_seconds"]
            floors = rollout_floor + update_floor, rollout_floor, update_floor
            cells = [
                f"{seconds:.2f} ({seconds / least:.1f}x)"
                for seconds, least in zip(times, floors, strict=True)
            ]
            cells += [
                f"{row['slowest']:.2f}",
                f"{row['first_ended'] - started:.0f}",
                f"{row['peak']:.2f}",
                f"{row['completion_length']:.0f}",
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

    ours = results.pop("tetherlm")
    print()
    for name, row in sorted(results.items(), key=lambda item: item[1]["seconds"]):
        speed, memory = row["seconds"] / ours["seconds"], ours["peak"] / row["peak"]
        print(f"{speed:.2f}x the speed of {name}, in {memory:.2f}x its memory")


if __name__ == "__main__":
    main()
