"""Seconds and peak memory of a GRPO step, beside TRL: python -m benchmarks.grpo_step WORKLOAD

Each trainer runs in a fresh process, on the same model and prompts. On a CPU they take turns, a step each, so
the memory must hold them all. Times are medians of the steps after the first, which warms up. Memory is the
process's resident peak on a CPU, and the allocator's peak on a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch

from benchmarks.step_trainers import (
    fastest_options,
    in_commit,
    in_default_precision,
    in_tetherlm,
    in_trl,
    measure,
)
from benchmarks.step_workloads import WORKLOADS, Workload, floor, machine_limits, save_model
from benchmarks.turns import in_turns


def peers(workload: Workload, micro_batches: list[int], with_defaults: bool) -> dict[str, tuple]:
    """TRL's settings to try, with the micro-batches of a step."""
    fast = fastest_options(workload)
    settings = {
        f"TRL, no checkpointing, {count} micro-batches": (in_trl, count, fast) for count in micro_batches
    }
    if micro_batches and with_defaults:
        settings["TRL, defaults"] = in_trl, 4, {}
    if micro_batches and workload.device == "cuda" and find_spec("vllm"):
        settings["TRL with vLLM, colocated"] = in_trl, 4, fast | {"use_vllm": True, "vllm_mode": "colocate"}
    return settings


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def source_of(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each trainer")
    parser.add_argument("--trl-steps", type=int, help="fewer for TRL, where it takes minutes a step")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="ours and TRL's")
    parser.add_argument("--memory", help="our budget, such as 12GiB; adds TRL's defaults")
    parser.add_argument("--trl", type=int, nargs="*", help="TRL's micro-batches to try; none leaves TRL out")
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit, in the default precision")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training file, for the workloads that need it")
    parser.add_argument("--tiny", action="store_true", help="a toy size on the CPU, to check this script")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    workload = replace(WORKLOADS[options.workload], gsm8k=options.gsm8k, precision=options.dtype)
    workload = workload.shrunk() if options.tiny else workload
    if workload.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"The workload {options.workload} needs a CUDA GPU.")
    if workload.needs_gsm8k and not options.gsm8k:
        sys.exit(
            f"The workload {options.workload} needs --gsm8k FILE, with question and answer on each line."
        )

    flops, bandwidth = in_fresh_process(machine_limits, workload)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(
        f"{options.workload}: {flops / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s here; {libraries}\n"
    )
    print("| Trainer | Seconds a step | Rollout | The rest | Fastest and slowest ", end="")
    print("| Start to step 1's end | Peak GiB | Mean length |\n" + "|---" * 8 + "|")

    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder, contenders = Path(name), {"tetherlm": (in_tetherlm, options.memory)}
        if options.against and options.dtype:
            contenders["tetherlm, default precision"] = in_default_precision, options.memory
        if options.against:
            contenders[f"Commit {options.against}"] = (
                in_commit,
                options.memory,
                source_of(options.against, folder),
            )
        counts = list(workload.trl_micro_batches) if options.trl is None else options.trl
        contenders |= peers(workload, counts, workload.device == "cuda" or options.memory is not None)
        in_fresh_process(save_model, workload, folder / "model")
        steps = {in_trl: options.trl_steps or options.steps}
        calls = {
            name: (measure, workload, trainer, folder, 1 + steps.get(trainer, options.steps), *setting)
            for name, (trainer, *setting) in contenders.items()
        }
        for name, started, row in in_turns(calls, together=workload.device == "cpu"):
            if row is None:
                print(f"| {name} | out of memory |")
                continue
            results[name], times = row, (row["seconds"], row["rollout_seconds"])
            cells = [f"{seconds:.2f}" for seconds in (*times, times[0] - times[1])]
            cells += [f"{row['fastest']:.2f}-{row['slowest']:.2f}", f"{row['first_ended'] - started:.0f}"]
            print(
                f"| {name} | {' | '.join(cells)} | {row['peak']:.2f} | {row['completion_length']:.0f} |",
                flush=True,
            )

    ours = results.pop("tetherlm")
    least = floor(workload, flops, bandwidth, ours)
    print(f"| The floor | {sum(least):.2f} | {least[0]:.2f} | {least[1]:.2f} | | | | |\n")
    print(f"{ours['seconds'] / sum(least):.2f}x the floor, for {ours['computed_tokens']:,.0f} tokens a step")
    for name, row in sorted(results.items(), key=lambda item: item[1]["seconds"]):
        speed, memory = row["seconds"] / ours["seconds"], ours["peak"] / row["peak"]
        print(f"{speed:.2f}x the speed of {name}, in {memory:.2f}x its memory")


if __name__ == "__main__":
    main()
