"""Seconds of a step of examples/own_loop.py, beside the built-in job: python -m benchmarks.own_loop

Both run the workload `sums` in processes of their own, and take turns. Times are medians after a first step.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from statistics import fmean

from benchmarks.step_trainers import in_tetherlm, measure
from benchmarks.step_workloads import (
    BETA,
    WORKLOADS,
    Workload,
    make_prompts,
    make_tokenizer,
    reward_of,
    save_model,
)
from benchmarks.turns import end_turn, in_turns

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_loop.py"


def in_own_loop(workload: Workload, folder: Path, steps: int) -> list[dict[str, float]]:
    import tetherlm

    grpo_step, score, rows = runpy.run_path(str(EXAMPLE))["grpo_step"], reward_of(workload), []
    every, lengths = make_prompts(workload, steps), []

    def reward(index, episode):
        lengths.append(len(episode.completion_ids))
        reply = [{"role": "assistant", "content": trainer.decode(episode)}]
        return score([reply], [episode.completion_ids], [batch[index]["answer"]])[0]

    with tetherlm.Trainer(
        folder / "model", tokenizer=make_tokenizer(workload), device=workload.device
    ) as trainer:
        for start in range(0, len(every), workload.prompts):
            batch, started = every[start : start + workload.prompts], time.time()
            sizes = workload.group_size, workload.new_tokens
            metrics = grpo_step(
                trainer, [row["prompt"] for row in batch], reward, BETA, workload.learning_rate, *sizes
            )
            times = {"seconds": time.time() - started, "ended": time.time()}
            rows.append(metrics | times | {"completion_length": fmean(lengths)})
            lengths.clear()
            end_turn()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="timed steps of each")
    workload, steps = WORKLOADS["sums"], 1 + parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(workload, folder / "model")
        calls = {
            "The example's loop": (measure, workload, in_own_loop, folder, steps),
            "tetherlm grpo": (measure, workload, in_tetherlm, folder, steps, None),
        }
        rows = {name: row for name, _, row in in_turns(calls)}
    print("| Loop | Seconds a step | Computed tokens | Mean length | Peak GiB |\n" + "|---" * 5 + "|")
    for name, row in rows.items():
        sizes = f"{row['computed_tokens']:.0f} | {row['completion_length']:.1f} | {row['peak']:.2f}"
        print(f"| {name} | {row['seconds']:.2f} | {sizes} |")
    own, job = (rows[name]["seconds"] for name in calls)
    print(f"\nThe example's loop takes {own / job:.2f}x the job's time.")


if __name__ == "__main__":
    main()
