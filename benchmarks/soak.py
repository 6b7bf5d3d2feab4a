"""Kills real runs again and again, and watches a long run's memory. It exits with 1 if a check fails.

python -m benchmarks.soak [--kills 100] [--steps 2000] [--ragged 300]
"""

import argparse
import logging
import random
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from tests.processes import kill_at_random, start, status_of
from tests.scenarios import assert_identical, make_inputs, record, train
from tests.tiny import save_tiny
from tests.tuning import PROMPTS, tune
from tetherlm.memory import gauges
from tetherlm.ops import linear

KILLED = ("reuse", "stale", "lora", "agent", "own-agent", "sft", "dpo", "distill", "ngram", "llama")
WATCHED = ("grpo", "ngram")
MOST_GROWTH_MIB = 10
# 16M weights, which is enough for the libraries' caches of shapes to show.
RAGGED_MODEL = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 2048,
}
RAGGED_BUDGET_MIB, SETTLED_STEP, MOST_GROWTH = 1300, 20, 0.05


def survive_kills(inputs, scenario, kills, chance):
    """A run that finishes between two kills is compared, and another is started."""
    options = {"max_steps": 4 * kills + 4, "eval_steps": 5}
    if scenario == "own-agent":
        options["eval_prompts"] = PROMPTS[:2]
    whole = train(inputs, scenario, inputs / f"{scenario}-whole", **options).output_dir
    done = during_saves = runs = 0
    while done < kills:
        runs += 1
        folder = inputs / f"{scenario}-{runs}"
        while done < kills and kill_at_random(chance, inputs, scenario, folder, save_steps=1, **options):
            done += 1
            during_saves += any(folder.rglob(".*.partial"))
        train(inputs, scenario, folder, **options)
        assert_identical(folder, whole)
    print(
        f"{scenario}: {done} kills, {during_saves} in the middle of a write, over {runs} x "
        f"{record(whole)['total_steps']} steps: weights and logs identical"
    )


def watch_memory(inputs, scenario, steps):
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    sizes, process, tenth = [], psutil.Process(), max(1, steps // 10)
    train(
        inputs,
        scenario,
        inputs / f"{scenario}-long",
        callback=lambda _: sizes.append(process.memory_info().rss / 2**20),
        max_steps=steps,
        save_steps=max(1, tenth // 2),
        eval_steps=max(1, tenth // 2),
    )
    early, late = statistics.median(sizes[tenth : 2 * tenth]), statistics.median(sizes[-tenth:])
    print(f"{scenario}: {early:.1f} MiB in the second tenth of {steps:,} steps, {late:.1f} MiB in the last")
    sys.exit(late - early > MOST_GROWTH_MIB)


def watch_ragged_prompts(inputs, steps, onednn):
    """With `onednn`, products go through the library that caches each shape, as on some processors."""
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    linear._PREFERS_ONEDNN |= onednn
    chance, peaks = random.Random(0), []
    prompts = ["".join(chance.choices("abcdefgh ", k=chance.randint(50, 1500))) for _ in range(steps)]
    tune(
        inputs / "ragged-model",
        inputs / f"ragged-{onednn}",
        prompts=prompts,
        prompts_per_step=1,
        max_completion_length=16,
        max_steps=steps,
        learning_rate=1e-6,
        log_samples=1,
        save_steps=50,
        memory=RAGGED_BUDGET_MIB * 2**20,
        callback=lambda _: peaks.append(gauges.peak(torch.device("cpu")) / 2**20),
    )
    settled, last = peaks[min(SETTLED_STEP, steps) - 1], gauges.peak(torch.device("cpu")) / 2**20
    print(
        f"Ragged prompts{', through oneDNN' * onednn}: a peak of {settled:,.0f} MiB by step "
        f"{SETTLED_STEP} and {last:,.0f} by step {steps} ({last / settled - 1:+.1%}), "
        f"of {RAGGED_BUDGET_MIB:,}"
    )
    sys.exit(last > min(RAGGED_BUDGET_MIB, settled * (1 + MOST_GROWTH)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--ragged", type=int, default=300, help="steps of a larger model on ragged prompts")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        inputs, chance = make_inputs(Path(folder)), random.Random(arguments.seed)
        # Each in a new process, whose heap has no free space for a leak to hide in.
        watching = [start(watch_memory, inputs, name, arguments.steps) for name in WATCHED if arguments.steps]
        save_tiny(inputs / "ragged-model", **RAGGED_MODEL)
        ways = {False, linear._HAS_ONEDNN and not linear._PREFERS_ONEDNN} if arguments.ragged else ()
        watching += [start(watch_ragged_prompts, inputs, arguments.ragged, onednn) for onednn in ways]
        for scenario in KILLED if arguments.kills else ():
            survive_kills(inputs, scenario, max(1, arguments.kills // len(KILLED)), chance)
        statuses = [status_of(process, None) for process in watching]
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main())
