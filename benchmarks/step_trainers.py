"""Runs a workload in each trainer. Each function returns a row a step, and is called in a fresh process."""

import logging
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.step_workloads import BETA, Workload, make_prompts, make_tokenizer, reward_of
from benchmarks.turns import end_turn


def measure(workload: Workload, trainer, *arguments) -> dict[str, float]:
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    first, *rows = trainer(workload, *arguments)
    medians = ("seconds", "rollout_seconds", "completion_length", "computed_tokens")
    seconds = [row["seconds"] for row in rows]
    return {key: median(row.get(key, 0) for row in rows) for key in medians} | {
        "peak": peak_bytes(workload.device) / 2**30,
        "first_ended": first["ended"],
        "fastest": min(seconds),
        "slowest": max(seconds),
    }


def peak_bytes(device: str) -> int:
    """Not through tetherlm, which may be another commit's."""
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def fastest_options(workload: Workload) -> dict:
    return {"activation_checkpointing": False, "model_init_kwargs": {"dtype": workload.dtype}}


def in_commit(
    workload: Workload, folder: Path, steps: int, memory: str | None, source: Path
) -> list[dict[str, float]]:
    assert "tetherlm" not in sys.modules
    sys.path.insert(0, str(source))
    return in_default_precision(workload, folder, steps, memory)


def in_default_precision(
    workload: Workload, folder: Path, steps: int, memory: str | None
) -> list[dict[str, float]]:
    return in_tetherlm(replace(workload, precision=None), folder, steps, memory)


def in_tetherlm(workload: Workload, folder: Path, steps: int, memory: str | None) -> list[dict[str, float]]:
    import tetherlm

    rows = []

    def note(metrics: dict) -> None:
        rows.append(metrics | {"ended": time.time()})
        end_turn()

    tetherlm.train_grpo(
        model=folder / "model",
        tokenizer=make_tokenizer(workload),
        prompts=make_prompts(workload, steps),
        reward=reward_of(workload),
        output_dir=folder / f"tetherlm-{os.getpid()}",
        overwrite=True,
        prompts_per_step=workload.prompts,
        num_generations=workload.group_size,
        max_completion_length=workload.new_tokens,
        beta=BETA,
        learning_rate=workload.learning_rate,
        dtype=workload.precision or "auto",
        lora_r=workload.lora_r,
        device=workload.device,
        memory=memory,
        callback=note,
    )
    return rows


def in_trl(
    workload: Workload, folder: Path, steps: int, micro_batches: int, options: dict
) -> list[dict[str, float]]:
    from peft import LoraConfig

    settings = {
        "per_device_train_batch_size": workload.prompts * workload.group_size // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "num_generations": workload.group_size,
        "max_completion_length": workload.new_tokens,
        "max_steps": steps,
        "learning_rate": workload.learning_rate,
        "use_cpu": workload.device == "cpu",
        "bf16": workload.dtype == torch.bfloat16,
    }
    adapter = (
        LoraConfig(r=workload.lora_r, lora_alpha=32, target_modules="all-linear") if workload.lora_r else None
    )
    prompts, tokenizer = make_prompts(workload, steps), make_tokenizer(workload)
    return timed_trl_steps(
        folder,
        reward_of(workload),
        prompts,
        settings | options,
        processing_class=tokenizer,
        peft_config=adapter,
    )


def timed_trl_steps(
    folder: Path, reward, prompts: list[dict], settings: dict, **arguments
) -> list[dict[str, float]]:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    rows = []

    def now() -> float:
        if not settings["use_cpu"]:
            torch.cuda.synchronize()
        return time.time()

    class Timed(GRPOTrainer):
        def _generate(self, *args, **kwargs):
            started = now()
            generated = super()._generate(*args, **kwargs)
            lengths = list(map(len, generated[1]))
            rows[-1] |= {"rollout_seconds": now() - started, "completion_length": sum(lengths) / len(lengths)}
            return generated

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            rows.append({"started": now()})

        def on_step_end(self, *args, **kwargs):
            rows[-1] |= {"seconds": now() - rows[-1]["started"], "ended": now()}
            end_turn()

    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    config = GRPOConfig(str(folder / "trl"), beta=BETA, **quiet | settings)
    trainer = Timed(
        str(folder / "model"), reward, config, Dataset.from_list(prompts), callbacks=[Clock()], **arguments
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return rows
