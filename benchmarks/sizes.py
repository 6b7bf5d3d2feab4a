"""Memory under QLoRA and under sharding: python -m benchmarks.sizes [qlora] [shard] [planned] [scale]

The first two are measured on the CPU, with random weights. The others are calculated, for GPUs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.grpo_step import in_fresh_process
from benchmarks.step_workloads import QWEN_7B, WORKLOADS, Shape, make_prompts, make_tokenizer
from tetherlm.memory.fixed import Machine
from tetherlm.memory.forecast import Tuning, forecast
from tetherlm.memory.plan import Workload

SMOLLM2_360M = Shape("llama", 49152, 960, 2560, 32, 15, 5)
QWEN_32B = Shape("qwen2", 152064, 5120, 27648, 64, 40, 8, tied=False)
LLAMA_8B = Shape("llama", 128256, 4096, 14336, 32, 32, 8, tied=False)
LLAMA_70B = Shape("llama", 128256, 8192, 28672, 80, 64, 8, tied=False)
# So few tokens that the peak is the fixed cost.
SMALL_STEP = replace(WORKLOADS["cpu"], shape=SMOLLM2_360M, prompts=4, prompt_tokens=(8, 8))
GIB = 2**30


def save_inputs(folder):
    AutoModelForCausalLM.from_config(SMOLLM2_360M.config(), dtype=torch.bfloat16).save_pretrained(
        folder / "model"
    )
    make_tokenizer(SMALL_STEP).save_pretrained(folder / "model")
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, make_prompts(SMALL_STEP, 2))))
    (folder / "reward.py").write_text(
        "def by_ids(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    )


def peaks(folder, processes, *flags):
    """Each process's, over a whole run of two steps with its saves, and the plan's estimate."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(processes)] * (
        processes > 1
    )
    command = [
        sys.executable,
        *launcher,
        "-m",
        "benchmarks.sizes",
        "--worker",
        str(folder),
        "grpo",
        "--device",
        "cpu",
    ]
    command += [
        "--model",
        folder / "model",
        "--prompts",
        folder / "prompts.jsonl",
        "--output-dir",
        folder / "run",
    ]
    command += ["--reward", f"{folder}/reward.py:by_ids", "--prompts-per-step", "4", "--num-generations", "2"]
    ended = subprocess.run(
        [*command, "--max-completion-length", "4", "--overwrite", *flags], capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(ended.stderr)
    planned = json.loads((folder / "run" / "run.json").read_text())["plan"]["estimate"]
    return ", ".join(
        f"{int((folder / f'peak-{rank}').read_text()) / GIB:.2f}" for rank in range(processes)
    ), planned / GIB


def work(folder, arguments):
    from tetherlm.cli.main import main
    from tetherlm.memory.gauges import peak

    status = main(arguments)
    Path(folder, f"peak-{os.environ.get('RANK', 0)}").write_text(str(peak(torch.device("cpu"))))
    sys.exit(status)


def measured(folder, cases):
    print("| Run | Peak GiB, each process | Planned |\n|---|---|---|")
    for name, case in cases.items():
        each, planned = peaks(folder, *case)
        print(f"| {name} | {each} | {planned:.2f} |", flush=True)
    print()


def calculated(shapes, ways):
    """Each way is a tuning, the number of processes, whether they shard, and whether a server samples."""
    with torch.device("meta"):
        skeletons = [AutoModelForCausalLM.from_config(shape.config()) for shape in shapes.values()]
    print(f"| GRPO in bfloat16, GiB a GPU | {' | '.join(shapes)} |\n|---|---|---|")
    for name, (tuning, processes, shards, has_server) in ways.items():
        workload = Workload(2, 8, 512, 512, keeps_reference=True, samples=not has_server)
        machine = Machine("cuda", torch.bfloat16, processes, shards, outline=shards and has_server)
        least = (forecast(skeleton, tuning, workload, machine).ample / GIB for skeleton in skeletons)
        print(f"| {name} | {' | '.join(f'{size:.1f}' for size in least)} |")


def planned():
    ways = {
        "Every weight, one GPU": (Tuning(0), 1, False, False),
        "Every weight, 8 GPUs": (Tuning(0), 8, False, False),
        "Every weight, 8 GPUs, `--shard`": (Tuning(0), 8, True, False),
        "LoRA of rank 16, one GPU": (Tuning(16), 1, False, False),
        "QLoRA of rank 16, one GPU": (Tuning(16, four_bit=True), 1, False, False),
    }
    calculated({"7B": QWEN_7B, "32B": QWEN_32B}, ways)


def scale():
    ways = {
        "LoRA, one GPU": (Tuning(16), 1, False, False),
        "QLoRA, one GPU": (Tuning(16, four_bit=True), 1, False, False),
        "LoRA, 8 GPUs, `--shard` and vLLM": (Tuning(16), 8, True, True),
        "Every weight, 8 GPUs": (Tuning(0), 8, False, False),
    }
    for processes in (8, 64):
        ways[f"Every weight, {processes} GPUs, `--shard`"] = Tuning(0), processes, True, False
        ways[f"Every weight, {processes} GPUs, `--shard` and vLLM"] = Tuning(0), processes, True, True
    calculated({"8B": LLAMA_8B, "70B": LLAMA_70B}, ways)


def main():
    if sys.argv[1:2] == ["--worker"]:
        work(sys.argv[2], sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["qlora", "shard", "planned", "scale"])
    parts, lora = parser.parse_args().parts, ("--lora-r", "16")
    cases = {
        "qlora": {"LoRA": (1, *lora), "QLoRA": (1, *lora, "--load-in-4bit")},
        "shard": {
            "1 process": (1,),
            "2 processes, sharded": (2, "--shard"),
            "4 processes, sharded": (4, "--shard"),
        },
    }
    with tempfile.TemporaryDirectory() as name:
        for part in parts:
            if part not in cases:
                {"planned": planned, "scale": scale}[part]()
                continue
            in_fresh_process(save_inputs, Path(name))
            measured(Path(name), cases[part])


if __name__ == "__main__":
    main()
