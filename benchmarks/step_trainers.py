"""Runs a workload in each trainer. Each function returns a row a step, and is called in a fresh process."""

import logging
import os
import sys
import time
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.step_workloads import BETA, Workload, make_prompts, make_tokenizer, reward_of
from benchmarks.turns import end_turn

QUIET_TRL = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}


def measure(workload: Workload, trainer, *arguments) -> dict:
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    first, *rows = trainer(workload, *arguments)
    medians = ("seconds", "rollout_seconds", "completion_length", "computed_tokens")
    seconds = [row["seconds"] for row in rows]
    return {key: median(row.get(key, 0) for row in rows) for key in medians} | {
        "peak": None if trainer is in_vllm else peak_bytes(workload.device) / 2**30,
        "first_ended": first["ended"],
        "fastest": min(seconds),
        "slowest": max(seconds),
        "rollouts": [row.get("rollout_seconds", 0) for row in rows],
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
    return in_tetherlm(workload, folder, steps, memory)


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
        beta=0 if workload.rollouts_only else BETA,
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


def in_trl_with_vllm(
    workload: Workload, folder: Path, steps: int, micro_batches: int, options: dict
) -> list[dict[str, float]]:
    _prepare_vllm(workload)
    if workload.device == "cpu":
        from trl.generation.vllm_generation import VLLMGeneration

        VLLMGeneration.sync_weights = lambda _: None  # It fails on a CPU.
    longest = max(map(len, _prompt_ids(workload, steps))) + workload.new_tokens
    colocated = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": longest}
    return in_trl(workload, folder, steps, micro_batches, options | colocated)


def in_vllm(workload: Workload, folder: Path, steps: int) -> list[dict[str, float]]:
    """Only the rollouts, with log-probs as for a trainer. Its workers' memory is not measured."""
    _prepare_vllm(workload)
    from vllm import LLM, SamplingParams

    prompts, rows = _prompt_ids(workload, steps), []
    engine = LLM(
        str(folder / "model"),
        dtype=workload.dtype,
        max_model_len=max(map(len, prompts)) + workload.new_tokens,
        generation_config="vllm",
    )
    sampling = SamplingParams(
        n=workload.group_size, max_tokens=workload.new_tokens, logprobs=0, detokenize=False
    )
    for first in range(0, len(prompts), workload.prompts):
        engine.reset_prefix_cache()  # As after an update.
        requests = [{"prompt_token_ids": ids} for ids in prompts[first : first + workload.prompts]]
        started = time.time()
        groups = engine.generate(requests, sampling, use_tqdm=False)
        seconds, length = (
            time.time() - started,
            mean(len(one.token_ids) for group in groups for one in group.outputs),
        )
        rows.append(
            {
                "seconds": seconds,
                "rollout_seconds": seconds,
                "completion_length": length,
                "ended": time.time(),
            }
        )
        time.sleep(2)  # Its idle workers spin for a second, which would slow the next trainer.
        end_turn()
    return rows


def _prepare_vllm(workload: Workload) -> None:
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    if workload.device == "cpu":
        settings |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def _prompt_ids(workload: Workload, steps: int) -> list[list[int]]:
    tokenizer, prompts = make_tokenizer(workload), [row["prompt"] for row in make_prompts(workload, steps)]
    if workload.is_real:
        return tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    return tokenizer(prompts)["input_ids"]


def train_with_callback(trainer, after_step) -> None:
    from transformers import PrinterCallback, TrainerCallback

    class Watcher(TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step()

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Watcher())
    trainer.train()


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

    if not hasattr(GRPOConfig, "activation_checkpointing"):  # vLLM may hold transformers at an older release.
        settings = {name.replace("activation_", "gradient_"): value for name, value in settings.items()}
    config = GRPOConfig(str(folder / "trl"), beta=BETA, **QUIET_TRL | settings)
    trainer = Timed(
        str(folder / "model"), reward, config, Dataset.from_list(prompts), callbacks=[Clock()], **arguments
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return rows
