"""Writes the stored fixtures of a release, with that release on the path.

    PYTHONPATH=RELEASE/src python tests/released/write.py tests/released/version-2

version-1/ is from commit 6d1fbbb, and version-2/ from commit 097ee67. The folder must hold the tiny models
that its runs name. Paths are relative, so that none of a machine's is stored.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import tetherlm

STOPPED_AT = 3
TEXT = "the cat sat on the mat.\nwhy not? a rat sat on a hat.\n" * 4


def digit_share(completions):
    return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]


class Game:
    def reset(self, seed):
        self.secret, self.peeks = seed % 10, 0
        return str(seed % 7)

    def peek(self) -> int:
        """Looks."""
        self.peeks += 1
        return self.secret

    def user_reply(self, message):
        return None if "a" in message else "no"

    def get_reward(self):
        return self.peeks / 3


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
_AGENT = {"model": "agent-model", "environment_factory": Game, "reward": "length"}
_EXAMPLES = [{"prompt": text, "answer": text[::-1]} for text in ("1+1?", "abc", "why", "12 34", "x.")]


def _exchange(number, **fields):
    return [
        {"role": "user", "content": f"{number}?"},
        {"role": "assistant", "content": "a" * number, **fields},
    ]


# Rows that later releases read in another way.
_CALL = {"name": "add", "arguments": "{}"}
_EXAMPLE_ROWS = [
    {"messages": _exchange(1), "system": "be brief", "history": [["a", "b"]], "label": True},
    {"messages": _exchange(2, thinking="hm"), "label": False},
    {"messages": _exchange(3, reasoning_content="hm", loss=False), "label": True},
    {"messages": _exchange(4, function_call=_CALL), "chat_template_kwargs": {"eos_token": ""}},
]
_PROMPT_ROWS = [
    {"prompt": _exchange(1), "system": "be brief", "label": False},
    {"prompt": _exchange(2, tool_calls=[_CALL])},
    {"prompt": [*_exchange(3, thinking="hm"), {"role": "user", "content": "why"}]},
]
RUNS = {
    "version-1": {
        "full": _GRPO | {"lr_scheduler_type": "cosine", "warmup_steps": 1},
        "lora": _GRPO | {"lora_r": 2},
        "mid-reuse": _GRPO | {"num_iterations": 2, "target_kl": 0.01},
        "ngram": {"corpus": "corpus", "width": 4, "context": 2, "batch_size": 16},
    },
    "version-2": {
        "best-mid-reuse": _GRPO | {"reward": digit_share, "num_iterations": 2, "eval_steps": 1},
        "agent": _GRPO | _AGENT | {"lora_r": 2, "num_iterations": 2, "max_completion_length": 20},
        "teacher": _GRPO | {"reward": None, "reference": "teacher", "beta": 1.0},
        "sft": {"model": "model", "examples": _EXAMPLES, "eval_examples": _EXAMPLES[:2], "batch_size": 2},
        "sft-rows": {
            "model": "agent-model",
            "examples": _EXAMPLE_ROWS,
            "batch_size": 2,
            "learning_rate": 0.01,
        },
        "grpo-rows": _GRPO | {"model": "agent-model", "prompts": _PROMPT_ROWS},
        "transformer": {"corpus": "corpus", "model": "transformer", "width": 32, "layers": 1, "context": 8},
    },
}


def train(release, name, output_dir, callback=None):
    """In the release's folder."""
    options = RUNS[release][name]
    jobs = {"corpus": tetherlm.pretrain, "examples": tetherlm.train_sft, "prompts": tetherlm.train_grpo}
    [job] = [job for data, job in jobs.items() if data in options]
    return job(output_dir=output_dir, max_steps=6, device="cpu", callback=callback, **options)


def _stop(metrics):
    if metrics["step"] == STOPPED_AT:
        raise InterruptedError


def main():
    os.chdir(sys.argv[1])
    release = Path.cwd().name
    tetherlm.ingest(store="corpus", texts=[TEXT], tokenizer="char").close()
    for name in RUNS[release]:
        with suppress(InterruptedError):
            train(release, name, f"stopped/{name}", _stop)
        train(release, name, f"finished/{name}")
        shutil.rmtree(f"finished/{name}/checkpoints")
    for path in list(Path().rglob("*")):
        if path.name in ("report.html", "README.md"):
            path.unlink()
        elif path.name in ("run.json", "start.json", "adapter_config.json", "tokenizer_config.json"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    Path(".gitattributes").write_text("* -text\n")


if __name__ == "__main__":
    main()
