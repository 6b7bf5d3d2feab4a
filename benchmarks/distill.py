"""gpt2 into distilgpt2, beside TRL's DistillationTrainer: python -m benchmarks.distill GSM8K.jsonl

`speed` times steps, which the trainers take in turns. `learning` gives each the same seconds of training, and
measures its KL to the teacher on held-out questions. The clock stands still while that is measured.
"""

import argparse
import json
import logging
import os
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.grpo_step import in_fresh_process
from benchmarks.step_trainers import QUIET_TRL, peak_bytes, train_with_callback
from benchmarks.turns import end_turn, in_turns

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
COMPLETIONS, LENGTH, LEARNING_RATE = 16, 64, 2e-5
HELD_OUT = 32


class Done(Exception):
    """Ends a run from its callback."""


def in_tetherlm(model, tokenizer, questions, generations, after_step, job="distill"):
    import tetherlm

    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "model": model,
            "tokenizer": tokenizer,
            "prompts": questions,
            "output_dir": folder,
            "prompts_per_step": COMPLETIONS // generations,
            "num_generations": generations,
            "max_completion_length": LENGTH,
            "learning_rate": LEARNING_RATE,
            "device": "cpu",
            "callback": lambda _: after_step(),
        }
        if job == "distill":
            tetherlm.distill(teacher=TEACHER, **options)
        else:
            tetherlm.train_grpo(reference=TEACHER, beta=1.0, **options)


def in_trl(model, tokenizer, questions, generations, after_step, micro_batches):
    """It samples once for each row, so a prompt is repeated. Its default loss is the reverse KL."""
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    rows = Dataset.from_list([row for row in questions for _ in range(generations)])
    with tempfile.TemporaryDirectory() as folder:
        config = DistillationConfig(
            folder,
            per_device_train_batch_size=COMPLETIONS // micro_batches,
            gradient_accumulation_steps=micro_batches,
            max_completion_length=LENGTH,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            disable_dropout=True,
            activation_checkpointing=False,
            use_cpu=True,
            bf16=False,
            **QUIET_TRL,
        )
        teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
        trainer = DistillationTrainer(model, teacher, config, rows, processing_class=tokenizer)
        train_with_callback(trainer, after_step)


def run(trainer, questions, generations, watch, *settings):
    """Calls `watch(model, tokenizer, seconds)` after each step, off the clock, until it gives a result."""
    model = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left", pad_token="<|endoftext|>")
    seconds, started = [], None

    def after_step():
        nonlocal started
        seconds.append(time.perf_counter() - started if started else None)
        if result := watch(model, tokenizer, seconds[1:]):
            raise Done(result)
        started = time.perf_counter()

    try:
        trainer(model, tokenizer, questions, generations, after_step, *settings)
    except Done as done:
        return done.args[0]
    raise ValueError("The questions ran out.")


def timed(steps, *arguments):
    def watch(_, __, seconds):
        return (median(seconds), peak_bytes("cpu") / 2**30) if len(seconds) == steps else end_turn()

    trainer, questions, generations, *settings = arguments
    return run(trainer, questions, generations, watch, *settings)


def held_out_kl(model, tokenizer, held_out):
    """In nats a token. Every trainer's model is measured by the same code, with the same random numbers."""
    import tetherlm

    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        options = {
            "prompts": held_out,
            "num_generations": 1,
            "max_completion_length": LENGTH,
            "device": "cpu",
        }
        row = tetherlm.evaluate(model=folder, reference=TEACHER, **options)
    return row["kl"] / row["sampled"]["completion_length"]


def learned(marks, held_out, *arguments):
    """The steps, seconds and KL at the first step after each mark. The first step counts as a median one."""
    points = []

    def watch(model, tokenizer, seconds):
        if seconds and (total := sum(seconds) + median(seconds)) >= marks[len(points)]:
            points.append((len(seconds) + 1, total, held_out_kl(model, tokenizer, held_out)))
        return points if len(points) == len(marks) else None

    trainer, questions, generations, *settings = arguments
    return run(trainer, questions, generations, watch, *settings)


def at_the_start(held_out):
    return held_out_kl(
        AutoModelForCausalLM.from_pretrained(STUDENT), AutoTokenizer.from_pretrained(STUDENT), held_out
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines, with `question` on each")
    parser.add_argument("--parts", nargs="+", choices=["speed", "learning"], default=["speed", "learning"])
    parser.add_argument("--generations", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--trl", type=int, nargs="+", default=[1, 2, 4], help="TRL's micro-batches to try")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each trainer")
    parser.add_argument("--seconds", type=float, nargs="+", default=[35, 105], help="when to measure the KL")
    options = parser.parse_args()
    with options.questions.open() as file:
        rows = [
            {"prompt": f"Question: {json.loads(line)['question']}\nAnswer:"} for line in islice(file, 4096)
        ]
    held_out, task = rows[:HELD_OUT], (rows[HELD_OUT:], options.generations)
    fastest = options.trl[0]

    if "speed" in options.parts:
        calls = {0: (timed, options.steps, in_tetherlm, *task)}
        calls |= {count: (timed, options.steps, in_trl, *task, count) for count in options.trl}
        results = {count: result for count, _, result in in_turns(calls)}
        print("| Trainer | Seconds a step | Times ours | Peak GiB |\n|---|---|---|---|")
        for count, (seconds, peak) in sorted(results.items()):
            name = f"TRL, {count} micro-batches" if count else "tetherlm distill"
            print(f"| {name} | {seconds:.2f} | {seconds / results[0][0]:.2f} | {peak:.2f} |", flush=True)
        fastest = min(options.trl, key=results.get)

    if "learning" in options.parts:
        print(f"\nHeld-out KL, nats a token. At the start: {in_fresh_process(at_the_start, held_out):.3f}\n")
        contenders = {
            "tetherlm distill": (in_tetherlm, *task),
            f"TRL, {fastest} micro-batches": (in_trl, *task, fastest),
            "tetherlm grpo --reference": (in_tetherlm, *task, "grpo"),
        }
        for name, arguments in contenders.items():
            points = in_fresh_process(learned, options.seconds, held_out, *arguments)
            cells = (f"{kl:.3f} ({steps} steps, {seconds:.0f} s)" for steps, seconds, kl in points)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
