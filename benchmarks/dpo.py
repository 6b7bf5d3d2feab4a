"""Seconds and memory of a DPO step, beside TRL's DPOTrainer: python -m benchmarks.dpo

The model has SmolLM2-135M's shape. Prompts and replies are random tokens, all of one length, so TRL has no
padding. The trainers take turns, a step each, and times are medians after a first step.
"""

import argparse
import logging
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.grpo_step import in_fresh_process
from benchmarks.step_trainers import QUIET_TRL, peak_bytes, train_with_callback
from benchmarks.step_workloads import WORKLOADS, make_tokenizer, save_model
from benchmarks.turns import end_turn, in_turns

WORKLOAD, PAIRS, LENGTH = WORKLOADS["cpu"], 2, 128


def make_pairs(count):
    draw = random.Random(0)

    def text(length):
        return "".join(f" t{draw.randrange(2, WORKLOAD.shape.vocabulary)}" for _ in range(length))

    # Each reply's last token is its end token.
    return [
        {"prompt": text(LENGTH), "chosen": text(LENGTH - 1) + " t0", "rejected": text(LENGTH - 1) + " t0"}
        for _ in range(count)
    ]


def in_tetherlm(folder, pairs, after_step):
    import tetherlm

    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    tetherlm.train_dpo(
        model=folder / "model",
        tokenizer=make_tokenizer(WORKLOAD),
        examples=pairs,
        output_dir=folder / "tetherlm",
        batch_size=PAIRS,
        device="cpu",
        callback=lambda _: after_step(),
    )


def in_trl(folder, pairs, after_step, micro_batches):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=PAIRS // micro_batches,
        gradient_accumulation_steps=micro_batches,
        num_train_epochs=1,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": WORKLOAD.dtype},
        use_cpu=True,
        bf16=False,
        **QUIET_TRL,
    )
    rows, tokenizer = Dataset.from_list(pairs), make_tokenizer(WORKLOAD)
    trainer = DPOTrainer(str(folder / "model"), args=config, train_dataset=rows, processing_class=tokenizer)
    train_with_callback(trainer, after_step)


def timed(trainer, folder, steps, *settings):
    seconds, started, peak = [], 0.0, 0.0

    def after_step():
        nonlocal started, peak
        seconds.append(time.perf_counter() - started)
        peak = peak_bytes("cpu") / 2**30
        end_turn()
        started = time.perf_counter()

    trainer(folder, make_pairs(PAIRS * (1 + steps)), after_step, *settings)
    return median(seconds[1:]), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each trainer")
    parser.add_argument("--trl", type=int, nargs="+", default=[1, 2], help="TRL's micro-batches to try")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_fresh_process(save_model, WORKLOAD, folder / "model")
        calls = {"tetherlm dpo": (timed, in_tetherlm, folder, options.steps)}
        calls |= {
            f"TRL, {one} micro-batches": (timed, in_trl, folder, options.steps, one) for one in options.trl
        }
        results = {name: result for name, _, result in in_turns(calls)}
    print("| Trainer | Seconds a step | Times ours | Peak GiB |\n|---|---|---|---|")
    for name, (seconds, peak) in results.items():
        print(f"| {name} | {seconds:.2f} | {seconds / results['tetherlm dpo'][0]:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
