"""The real-model part of kl.py: distilgpt2 learns to continue review openings positively."""

import json
import tempfile
from itertools import product
from pathlib import Path

import tetherlm

SUBJECTS = [
    "The film",
    "This book",
    "The meal",
    "Our hotel",
    "The concert",
    "This phone",
    "The play",
    "Her album",
]
VERBS = ["was", "is", "seemed", "felt", "looked", "has been", "turned out", "remains"]
OPENINGS = [f"{subject} {verb}" for subject, verb in product(SUBJECTS, VERBS)]
# A diagonal of the table, so that each subject and each verb is held out once.
HELD_OUT = OPENINGS[:: len(VERBS) + 1]
SETTINGS = {
    "model": "distilbert/distilgpt2",
    "reward": "classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE",
    "prompts": [opening for opening in OPENINGS if opening not in HELD_OUT],
    "eval_prompts": HELD_OUT * 2,
    "prompts_per_step": 4,
    "num_generations": 8,
    "max_completion_length": 32,
    "max_steps": 16,
    "learning_rate": 5e-5,
    "beta": 0.1,
}


def tune(kl, seed):
    """Held-out reward and exact KL at each evaluation of one run."""
    with tempfile.TemporaryDirectory() as folder:
        tetherlm.train_grpo(output_dir=folder, kl=kl, seed=seed, **SETTINGS)
        lines = Path(folder, "evals.jsonl").read_text().splitlines()
    return [_point(row["step"], row["sampled"]["reward"], row["kl"]) for row in map(json.loads, lines)]


def _point(step, reward, kl):
    return {"step": step, "reward": reward, "kl": kl, "objective": reward - SETTINGS["beta"] * kl}
