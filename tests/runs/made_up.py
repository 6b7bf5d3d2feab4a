"""Output folders with made-up numbers, written through the real `RunFolder`."""

import math
import random

from tetherlm.runs.folder import RunFolder

GIB = 2**30


def weights(content=b"weights"):
    return lambda folder: (folder / "model.safetensors").write_bytes(content)


def contents(folder):
    """Every file's bytes, by relative name."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def write_run(path, metrics, /, *, kind="grpo", samples=(), evals=(), **fields):
    with RunFolder(path, kind, overwrite=False) as folder:
        folder.start(None, **{"settings": {}, "status": "finished", **fields})
        folder.append("metrics", [{"step": step, **row} for step, row in enumerate(metrics, 1)])
        folder.append("samples", samples)
        folder.append("evals", evals)
        folder.commit_step()
    return path


def evaluation(step, reward, *, half_width=0.05, prompts=64, reply="15", prompt=None):
    scores = {
        "reward": reward,
        "interval": None if half_width is None else [reward - half_width, reward + half_width],
        "rewards": {"number": reward * 0.9, "finished": reward * 0.1},
        "completion_length": 9.5,
        "truncated_share": 0.25,
        "unscored_share": 0.0,
    }
    examples = [
        {
            "row": row,
            "prompt": prompt or [{"role": "user", "content": f"What is {row}+{15 - row}?"}],
            "completion": reply,
            "reward": float(step > 0),
        }
        for row in range(3)
    ]
    return {
        "step": step,
        "prompts": prompts,
        "num_generations": 8,
        "sampled": scores,
        "greedy": scores,
        "pass_at_k": {"1": reward, "8": min(1, reward + 0.3)},
        "kl": 3.1 if step else 0.0,
        "examples": examples,
    }


def episode(result="15", reply="It is 15."):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 7, "b": 8}}}
    return [
        {"role": "assistant", "reasoning_content": "I should add.", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": result},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "Yes."},
    ]


def grpo_metrics(steps, *, gain=0.6, seed=0):
    noise = random.Random(seed).gauss
    for step in range(steps):
        progress = 1 - math.exp(-4 * step / steps)
        reward = 0.2 + gain * progress + noise(0, 0.04)
        yield {
            "reward": reward,
            "rewards/number": reward * 0.9,
            "rewards/finished": reward * 0.1,
            "kl": 5 * gain * progress**2 * (1 + noise(0, 0.1)),
            "beta": 0.05,
            "entropy": 1.2 - 0.5 * progress + noise(0, 0.03),
            "completion_length": 11 - 4 * progress + noise(0, 0.3),
            "truncated_share": 0.6 * (1 - progress),
            "no_signal_share": 0.3 * progress,
            "grad_norm": math.exp(noise(0, 0.4)),
            "learning_rate": 2e-5,
            "seconds": 4.0,
            "rollout_seconds": 1.5,
            "reward_seconds": 0.25,
            "update_seconds": 2.0,
        }


def grpo_run(path, /, steps=40, *, gain=0.6, seed=0, settings=None, **changes):
    """A run that learns, with every field filled."""
    fields = {
        "settings": {"model": "some/model", "reward": ["number", "finished"], "kl": "k1-reward", "beta": 0.05}
        | {"output_dir": str(path), "max_steps": steps, "lora_target_modules": None}
        | (settings or {}),
        "versions": {"tetherlm": "0.1.0"},
        "total_steps": steps,
        "device": "cpu",
        "path": "fast",
        "plan": {"budget": 6 * GIB, "estimate": 3 * GIB, "parts": {"weights": GIB, "optimizer": 2 * GIB}}
        | {"head_tile": 512},
        "peak_memory": int(2.5 * GIB),
        "evals": [evaluation(0, 0.2, reply="Let us add the two"), evaluation(steps, 0.2 + gain)],
    } | changes
    return write_run(path, grpo_metrics(steps, gain=gain, seed=seed), **fields)
