"""Seconds and memory of supervised tuning, beside TRL's SFTTrainer: python -m benchmarks.sft CHATS.jsonl

Each trainer makes two passes over the same conversations, in a fresh process, and learns their replies.
The second pass is timed.
"""

import argparse
import json
import logging
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks.grpo_step import in_fresh_process
from benchmarks.step_trainers import QUIET_TRL, peak_bytes, train_with_callback
from benchmarks.step_workloads import REAL_MODEL

BATCH = 8
# TRL's micro-batch, and its other settings. A micro-batch of one has no padding, and packing needs a GPU.
PEERS = {
    "one example at a time": (1, {}),
    "one at a time, unchunked loss": (1, {"loss_type": "nll"}),
    "two at a time": (2, {}),
    "one padded batch": (8, {}),
}


def in_tetherlm(rows):
    import tetherlm

    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        tetherlm.train_sft(
            model=REAL_MODEL,
            examples=rows,
            output_dir=folder,
            batch_size=BATCH,
            num_train_epochs=2,
            device="cpu",
            callback=lambda _: ends.append((time.perf_counter(), peak_bytes("cpu"))),
        )
    return ends


def in_trl(rows, micro_batch, options):
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    ends = []

    # This model's template has no generation markers, so TRL is told where the reply starts.
    pairs = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=BATCH // micro_batch,
            num_train_epochs=2,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            model_init_kwargs={"dtype": torch.float32},
            **QUIET_TRL,
            **options,
        )
        trainer = SFTTrainer(REAL_MODEL, config, train_dataset=Dataset.from_list(pairs))
        train_with_callback(trainer, lambda: ends.append((time.perf_counter(), peak_bytes("cpu"))))
    return ends


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSON Lines, with `messages` on each")
    parser.add_argument("--steps", type=int, default=3, help="in a pass")
    options = parser.parse_args()
    with options.chats.open() as file:
        rows = list(map(json.loads, islice(file, BATCH * options.steps)))
    contenders = {"tetherlm": (in_tetherlm,)} | {
        f"TRL, {name}": (in_trl, *one) for name, one in PEERS.items()
    }
    print("| Trainer | Seconds a step | Times ours | Peak GiB |\n|---|---|---|---|")
    ours = None
    for name, (trainer, *setting) in contenders.items():
        ends = in_fresh_process(trainer, rows, *setting)
        seconds = (ends[-1][0] - ends[options.steps - 1][0]) / options.steps
        ours = ours or seconds
        print(f"| {name} | {seconds:.2f} | {seconds / ours:.2f} | {ends[-1][1] / 2**30:.2f} |", flush=True)


if __name__ == "__main__":
    main()
