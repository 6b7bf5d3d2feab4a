"""Small runs, and reading what they wrote."""

import json
from pathlib import Path

from safetensors.torch import load_file

import tetherlm

PROMPTS = [
    {"prompt": text, "answer": "1"} for text in ("1+1?", "a", "what is 7?", "abc de", "12 34", "why", "x.")
]


def digit_share(completions):
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


def tune(model, output_dir, **options):
    defaults = {
        "prompts": PROMPTS,
        "reward": digit_share,
        "prompts_per_step": 3,
        "num_generations": 4,
        "max_completion_length": 6,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "log_samples": -1,
        "device": "cpu",
    }
    return tetherlm.train_grpo(model=model, output_dir=output_dir, **defaults | options)


def logged(folder, name="metrics"):
    """The log's rows, without their times."""
    rows = map(json.loads, Path(folder, f"{name}.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.endswith("seconds")} for row in rows]


def saved_weights(folder):
    return load_file(next(Path(folder, "model").glob("*.safetensors")))
