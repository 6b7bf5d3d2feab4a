"""Writes the stored fixtures with whichever tetherlm is on the path. version-1/ is from commit 6d1fbbb.

    PYTHONPATH=RELEASE/src python tests/released/write.py tests/released/version-1

The folder must hold the tiny `model/`. Paths are relative, so that none of a machine's is stored.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import tetherlm

STOPPED_AT = 3
TEXT = "the cat sat on the mat.\nwhy not? a rat sat on a hat.\n" * 4
_GRPO = {
    "model": "model",
    "prompts": ["1+1?", "a", "why"],
    "eval_prompts": ["b"],
    "reward": ["regex:[0-9]", "length"],
    "prompts_per_step": 2,
    "num_generations": 4,
    "max_completion_length": 4,
    "learning_rate": 0.01,
    "log_samples": 1,
}
RUNS = {
    "full": _GRPO | {"lr_scheduler_type": "cosine", "warmup_steps": 1},
    "lora": _GRPO | {"lora_r": 2},
    "mid-reuse": _GRPO | {"num_iterations": 2, "target_kl": 0.01},
    "ngram": {"corpus": "corpus", "width": 4, "context": 2, "batch_size": 16},
}


def train(name, output_dir, callback=None):
    """In the fixtures' folder."""
    job = tetherlm.pretrain if name == "ngram" else tetherlm.train_grpo
    return job(output_dir=output_dir, max_steps=6, device="cpu", callback=callback, **RUNS[name])


def _stop(metrics):
    if metrics["step"] == STOPPED_AT:
        raise InterruptedError


def main():
    os.chdir(sys.argv[1])
    tetherlm.ingest(store="corpus", texts=[TEXT], tokenizer="char").close()
    for name in RUNS:
        with suppress(InterruptedError):
            train(name, f"stopped/{name}", _stop)
        train(name, f"finished/{name}")
        shutil.rmtree(f"finished/{name}/checkpoints")
    for path in list(Path().rglob("*")):
        if path.name in ("report.html", "README.md"):
            path.unlink()
        elif path.name in ("run.json", "adapter_config.json", "tokenizer_config.json"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    Path(".gitattributes").write_text("* -text\n")


if __name__ == "__main__":
    main()
