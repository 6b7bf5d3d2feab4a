"""Kills real runs again and again, and watches a long run's memory. It exits with 1 if either check fails.

python -m benchmarks.soak [--kills 100] [--steps 2000]
"""

import argparse
import logging
import random
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from tests.processes import kill_at_random, start, status_of
from tests.scenarios import assert_identical, make_inputs, record, train

# The share of the kills that each gets.
KILLED = {"reuse": 0.4, "lora": 0.2, "ngram": 0.2, "llama": 0.2}
WATCHED = ("grpo", "ngram")
MOST_GROWTH_MIB = 10


def survive_kills(inputs, scenario, kills, chance):
    """A run that finishes between two kills is compared, and another is started."""
    options = {"max_steps": 4 * kills + 4, "eval_steps": 5}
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        inputs, chance = make_inputs(Path(folder)), random.Random(arguments.seed)
        # Each in a new process, whose heap has no free space for a leak to hide in.
        watching = [start(watch_memory, inputs, name, arguments.steps) for name in WATCHED]
        for scenario, share in KILLED.items():
            survive_kills(inputs, scenario, max(1, round(share * arguments.kills)), chance)
        statuses = [status_of(process, None) for process in watching]
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main())
