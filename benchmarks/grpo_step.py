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
from multiprocessing import get_context
from pathlib import Path
from statistics import median

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch

from benchmarks.step_trainers import (
    fastest_options,
    in_commit,
    in_tetherlm,
    in_trl,
    in_trl_with_vllm,
    in_vllm,
    measure,
)
from benchmarks.step_workloads import WORKLOADS, Workload, floor, machine_limits, save_model
from benchmarks.turns import in_turns

VLLM = "vLLM, the rollout alone"


def peers(workload: Workload, options: argparse.Namespace) -> dict[str, tuple]:
    """Each peer's function and its settings."""
    settings = {VLLM: (in_vllm,)} if options.vllm else {}
    counts = workload.trl_micro_batches if options.trl is None else options.trl
    if options.rollouts or not counts:
        return settings
    fast = fastest_options(workload)
    for count in counts:
        settings[f"TRL, no checkpointing, {count} micro-batches"] = in_trl, count, fast
        if options.vllm:
            settings[f"TRL with vLLM, {count} micro-batches"] = in_trl_with_vllm, count, fast
    if workload.device == "cuda" or options.memory:
        settings["TRL, defaults"] = in_trl, 4, {}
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
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of every trainer")
    parser.add_argument("--memory", help="our budget, such as 12GiB; adds TRL's defaults")
    parser.add_argument("--trl", type=int, nargs="*", help="TRL's micro-batches to try; none leaves TRL out")
    parser.add_argument("--against", metavar="COMMIT", help="also run this commit of tetherlm")
    parser.add_argument("--vllm", metavar="PYTHON", help="a Python with vLLM and TRL; adds both")
    parser.add_argument("--rollouts", action="store_true", help="time only the rollouts, without TRL")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's training file, for the workloads that need it")
    parser.add_argument("--tiny", action="store_true", help="a toy size on the CPU, to check this script")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    workload = replace(
        WORKLOADS[options.workload],
        gsm8k=options.gsm8k and options.gsm8k.resolve(),
        precision=options.dtype,
        rollouts_only=options.rollouts,
    )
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
    results = run_in_turns(workload, options)
    if options.rollouts:
        print_rollouts(results)
    else:
        print_steps(results, floor(workload, flops, bandwidth, results["tetherlm"]))
    if workload.device == "cpu" and any(name.startswith("TRL with vLLM") for name in results):
        print("TRL's weight sync fails on a CPU and was skipped: its vLLM sampled from the first weights.")


def run_in_turns(workload: Workload, options: argparse.Namespace) -> dict[str, dict]:
    """What each trainer measured, unless it ran out of memory."""
    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder, contenders = Path(name), {"tetherlm": (in_tetherlm, options.memory)}
        if options.against:
            source = source_of(options.against, folder)
            contenders[f"Commit {options.against}"] = in_commit, options.memory, source
        contenders |= peers(workload, options)
        in_fresh_process(save_model, workload, folder / "model")
        steps = dict.fromkeys((in_trl, in_trl_with_vllm), options.trl_steps or options.steps)
        calls = {
            name: (measure, workload, trainer, folder, 1 + steps.get(trainer, options.steps), *setting)
            for name, (trainer, *setting) in contenders.items()
        }
        pythons = {name: options.vllm for name in calls if "vLLM" in name}
        for name, started, row in in_turns(calls, workload.device == "cpu", pythons):
            if row is None:
                print(f"{name} ran out of memory.\n", flush=True)
            else:
                results[name] = row | {"start_seconds": row["first_ended"] - started}
    return {name: results[name] for name in calls if name in results}


def peak_of(row: dict) -> str:
    return "" if row["peak"] is None else f"{row['peak']:.2f}"


def print_steps(results: dict[str, dict], least: tuple[float, float]) -> None:
    print("| Trainer | Seconds a step | Rollout | The rest | Fastest and slowest ", end="")
    print("| Start to step 1's end | Peak GiB | Mean length |\n" + "|---" * 8 + "|")
    for name, row in results.items():
        whole, rollout = row["seconds"], row["rollout_seconds"]
        cells = [f"{seconds:.2f}" for seconds in (whole, rollout, whole - rollout)]
        cells += [f"{row['fastest']:.2f}-{row['slowest']:.2f}", f"{row['start_seconds']:.0f}"]
        print(f"| {name} | {' | '.join(cells)} | {peak_of(row)} | {row['completion_length']:.0f} |")
    print(f"| The floor | {sum(least):.2f} | {least[0]:.2f} | {least[1]:.2f} | | | | |\n")
    ours = results["tetherlm"]
    print(f"{ours['seconds'] / sum(least):.2f}x the floor, for {ours['computed_tokens']:,.0f} tokens a step")
    for name, row in list(results.items())[1:]:
        ratios = f"{row['rollout_seconds'] / ours['rollout_seconds']:.2f}x the speed in the rollout"
        if name != VLLM:
            speed, memory = row["seconds"] / ours["seconds"], ours["peak"] / row["peak"]
            ratios += f" and {speed:.2f}x in the whole step, in {memory:.2f}x the memory"
        print(f"Against {name}: {ratios}")


def print_rollouts(results: dict[str, dict]) -> None:
    """Each ratio compares two rollouts of the same prompts, which ran one after the other."""
    print("| Sampler | Seconds a rollout | Mean length | Peak GiB | Our speed against it | Least and most |")
    print("|---" * 6 + "|")
    for name, row in results.items():
        ratios = [
            theirs / ours
            for theirs, ours in zip(row["rollouts"], results["tetherlm"]["rollouts"], strict=True)
        ]
        cells = f"{row['rollout_seconds']:.2f} | {row['completion_length']:.0f} | {peak_of(row)}"
        print(f"| {name} | {cells} | {median(ratios):.2f}x | {min(ratios):.2f}-{max(ratios):.2f} |")


if __name__ == "__main__":
    main()
