"""The part of kl.py on a small transformer, which learns to write kinder Shakespeare."""

import json
import random
import re
import tempfile
from pathlib import Path
from statistics import fmean

import tetherlm

PROMPT_LENGTH, LENGTH = 16, 128
KIND_WORD, PAY = re.compile(r"\b(love|sweet|good|fair|dear|heart|gentle|kind)\b"), 0.15
# Every run is judged by reward - BETA * KL, whichever beta it trained with.
BETA, K3_BETAS, TUNING_SEED = 0.05, (0.06, 0.075, 0.1), 3
SHAPE = {"model": "transformer", "layers": 2, "width": 64, "context": PROMPT_LENGTH + LENGTH}
SETTINGS = {"prompts_per_step": 4, "max_steps": 800, "learning_rate": 1.5e-4, "lr_scheduler_type": "linear"}
EVALUATED_PROMPTS = 128


def kind_words(completions):
    return [PAY * len(KIND_WORD.findall(text)) for text in completions]


class Task:
    """Prompts are the starts of lines. The held-out ones are from the tail that pretraining left out."""

    def __init__(self, text, folder):
        pretrained = tetherlm.pretrain(corpus=text, output_dir=folder, learning_rate=5e-3, **SHAPE)
        self.model, self.held_out_loss = pretrained.model_dir, pretrained.after["held_out_loss"]
        whole = Path(text).read_text()
        split = len(whole) * 9 // 10
        self.training, held_out = _line_starts(whole[:split]), _line_starts(whole[split:])
        self.held_out, self.validation = held_out[:EVALUATED_PROMPTS], held_out[-EVALUATED_PROMPTS:]

    def tune(self, kl, beta, seed):
        """The tuning seed is measured on prompts of its own, so that choosing a beta sees no test prompt."""
        shared = {"reward": kind_words, "max_completion_length": LENGTH, "seed": seed}
        with tempfile.TemporaryDirectory() as folder:
            tetherlm.train_grpo(
                model=self.model,
                prompts=self.training,
                output_dir=folder,
                kl=kl,
                beta=beta,
                **shared,
                **SETTINGS,
            )
            steps = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
            figures = self.measure(folder, self.validation if seed == TUNING_SEED else self.held_out, seed)
        objectives, fifth = [step["reward"] - BETA * step["kl"] for step in steps], len(steps) // 5
        return figures | {
            "fifths": [fmean(objectives[at : at + fifth]) for at in range(0, len(steps), fifth)]
        }

    def measure(self, model, prompts, seed):
        options = {"reward": kind_words, "max_completion_length": LENGTH, "seed": seed}
        row = tetherlm.evaluate(model=model, reference=self.model, prompts=prompts, **options)
        reward = row["sampled"]["reward"]
        return {"reward": reward, "kl": row["kl"], "objective": reward - BETA * row["kl"]}


def _line_starts(text):
    starts = sorted({line[:PROMPT_LENGTH] for line in text.splitlines() if len(line) > 2 * PROMPT_LENGTH})
    random.Random(0).shuffle(starts)
    return [{"prompt": start} for start in starts]
