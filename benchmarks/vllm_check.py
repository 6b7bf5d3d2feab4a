"""Trains against a real vLLM server: python -m benchmarks.vllm_check PYTHON [--model MODEL]

PYTHON is one that has vLLM. For LoRA and for all weights, a server is started on the loopback interface with
the command that tetherlm's messages give. Without --model, the model is a small random Llama.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tetherlm
from benchmarks.step_workloads import WORKLOADS, Shape, make_prompts, make_tokenizer
from tetherlm.rollout.vllm_client import ServerNeeds

SMALL = replace(
    WORKLOADS["cpu"], shape=Shape("llama", 512, 128, 256, 2, 2, 1), prompts=4, prompt_tokens=(8, 8)
)
STEPS = 3
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# The server's own defaults would change the policy, if a request left any out.
DEFAULTS = {"temperature": 0.2, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2.0, "max_new_tokens": 12}


def even_share(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def save_small_model(folder):
    torch.manual_seed(0)
    config = SMALL.shape.config()
    config.initializer_range = 0.1  # So that another model's log-probs are far from this one's.
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer(SMALL).save_pretrained(folder)
    return str(folder)


@contextmanager
def serving(python, needs, log):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    switch, _, *arguments = shlex.split(needs.command)
    command = [python, "-m", "vllm.entrypoints.cli.main", *arguments, "--host", address[0]]
    command += ["--port", str(address[1]), "--enforce-eager", "--gpu-memory-utilization", "0.3"]
    command += ["--max-num-seqs", "16", "--override-generation-config", json.dumps(DEFAULTS)]
    environment = os.environ | ENVIRONMENT | dict([switch.split("=")])
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
    try:
        while not is_listening(address):
            if server.poll() is not None:
                raise RuntimeError("The server did not start.")
            time.sleep(1)
        yield f"http://{address[0]}:{address[1]}"
    except Exception:
        print(log.read_text()[-6000:], file=sys.stderr)
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def check(url, model, folder, **options):
    """The gap must stay near the first step's, which is rounding, while the weights move much further."""
    tetherlm.train_grpo(
        model=model,
        prompts=make_prompts(SMALL, STEPS),
        reward=even_share,
        output_dir=folder,
        vllm_server_base_url=url,
        dtype="bfloat16",
        temperature=0.8,
        prompts_per_step=4,
        num_generations=4,
        max_completion_length=16,
        max_steps=STEPS,
        log_samples=-1,
        **options,
    )
    metrics, samples = (
        list(map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines()))
        for name in ("metrics", "samples")
    )
    last = [row for row in samples if row["step"] == STEPS]
    moved = sum(abs(row["logprob"] - row["ref_logprob"]) for row in last)
    moved /= sum(len(row["completion_ids"]) for row in last)
    first, gap = metrics[0]["sampler_gap"], max(row["sampler_gap"] for row in metrics)
    passed = gap < min(2 * first, moved / 3)
    print(
        f"| {folder.name} | {first:.4f}, {gap:.4f} | {moved:.4f} | {'passed' if passed else 'FAILED'} |",
        flush=True,
    )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--model")
    parser.add_argument("--weights", nargs="+", choices=["lora", "all"], default=["lora", "all"])
    options, results = parser.parse_args(), []
    print("| Run | First and largest sampler_gap | Distance from the start, a token | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = options.model or save_small_model(folder / "model")
        for weights in options.weights:
            rank, rate = (8, 1e-2) if weights == "lora" else (0, 3e-3)
            with serving(options.python, ServerNeeds(model, "bfloat16", 256, rank), folder / "log") as url:
                for lag in (0, 1):
                    run = folder / f"{weights}, max_staleness {lag}"
                    results.append(check(url, model, run, lora_r=rank, learning_rate=rate, max_staleness=lag))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
