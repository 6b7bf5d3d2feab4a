"""A GRPO step with tools, beside TRL's own tool loop: python -m benchmarks.agent

An episode has four turns: three calls of an async tool that takes 0.1-1 s at random, and an answer. The model
has SmolLM2-135M's shape and tokenizer, under Qwen 2.5's chat template. Its weights are set so that it keeps
to that script, which both trainers then sample for themselves. The same loop also runs as an agent on the
`openai` client, through the chat endpoint.
"""

import argparse
import asyncio
import json
import logging
import random
import tempfile
from importlib import resources
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from openai import AsyncOpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

from benchmarks.grpo_step import in_fresh_process
from benchmarks.step_trainers import peak_bytes, timed_trl_steps
from benchmarks.step_workloads import BETA, REAL_MODEL, SMOLLM2_135M
from benchmarks.turns import end_turn, in_turns

PROMPTS, GROUP_SIZE, CALLS, LENGTH = 2, 8, 3, 400
# A turn is a token drawn from CHOICES, so that episodes differ, then FILLERS more, and then a call.
CHOICES, FILLERS = 64, 22
CALL = '\n<tool_call>\n{"name": "look_up", "arguments": {"topic": "tides"}}\n</tool_call>'


async def look_up(topic: str) -> str:
    """Finds a fact.

    Args:
        topic: What it is to be about.
    """
    await asyncio.sleep(random.uniform(0.1, 1))
    return f"There are {random.randrange(10**4)} notes on {topic}."


async def agent(prompt, base_url, api_key, model):
    messages, tools = list(prompt), [get_json_schema(look_up)]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(CALLS + 1):
            response = await client.chat.completions.create(model=model, messages=messages, tools=tools)
            messages.append(message := response.choices[0].message)
            for call in message.tool_calls if turn < CALLS else ():
                result = await look_up(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def arbitrary(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


@torch.no_grad()
def save_model(folder):
    """Its layers add nothing, though they cost as much as any. So each token alone decides the next."""
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")
    tokenizer.chat_template = resources.files("trl").joinpath("chat_templates/qwen2_5.jinja").read_text()
    words = [f"«{number}»" for number in range(CHOICES + FILLERS)]
    tokenizer.add_tokens([*words, CALL])
    ids = tokenizer.convert_tokens_to_ids([*words, CALL])
    config = SMOLLM2_135M.config()
    config.update(
        {"vocab_size": len(tokenizer), "tie_word_embeddings": False, "eos_token_id": tokenizer.eos_token_id}
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(1e-4)
        layer.mlp.down_proj.weight.mul_(1e-4)
    table, head = model.model.embed_tokens.weight, model.lm_head.weight.zero_()
    table[ids[:CHOICES]] = table[ids[0]].clone()
    steps = [
        (tokenizer.encode("\n")[0], ids[:CHOICES]),
        *pairwise([ids[0], *ids[CHOICES:], tokenizer.eos_token_id]),
    ]
    for before, after in steps:
        head[after] = 40 * table[before] / table[before].norm() / config.hidden_size**0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prompts(steps):
    return [
        {"prompt": [{"role": "user", "content": f"Write on the tides of day {day}."}]}
        for day in range(PROMPTS * steps)
    ]


def in_tetherlm(folder, steps, through_endpoint):
    import tetherlm

    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    rows = []
    loop = {"agent": agent} if through_endpoint else {"tools": look_up, "max_tool_calling_iterations": CALLS}
    tetherlm.train_grpo(
        model=folder / "model",
        prompts=prompts(steps),
        reward=arbitrary,
        output_dir=folder / ("agent" if through_endpoint else "tools"),
        prompts_per_step=PROMPTS,
        max_completion_length=LENGTH,
        beta=BETA,
        device="cpu",
        callback=lambda row: rows.append(row) or end_turn(),
        **loop,
    )
    assert all(row["turns"] == CALLS + 1 and not row["tool_error_share"] for row in rows)
    assert not any(row.get("forked_share") for row in rows)
    return rows, peak_bytes("cpu")


def in_trl(folder, steps, micro_batches):
    settings = {
        "per_device_train_batch_size": PROMPTS * GROUP_SIZE // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "max_completion_length": LENGTH,
        "max_tool_calling_iterations": CALLS,
        "max_steps": steps,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
    }
    rows = timed_trl_steps(folder, arbitrary, prompts(steps), settings, tools=[look_up])
    assert all(row["completion_length"] > (CALLS + 1) * FILLERS for row in rows)
    return rows, peak_bytes("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each trainer")
    parser.add_argument("--trl", type=int, nargs="*", default=[4, 8], help="TRL's micro-batches to try")
    options = parser.parse_args()
    contenders = {"tetherlm": (in_tetherlm, False), "tetherlm, through the endpoint": (in_tetherlm, True)} | {
        f"TRL, {count} micro-batches": (in_trl, count) for count in options.trl
    }
    print(
        "| Trainer | Seconds a step | Times ours | Rollout | Of it only waiting | Peak GiB |\n"
        + "|---" * 6
        + "|"
    )
    ours = None
    with tempfile.TemporaryDirectory() as name:
        in_fresh_process(save_model, Path(name, "model"))
        calls = {
            label: (trainer, Path(name), options.steps + 1, *setting)
            for label, (trainer, *setting) in contenders.items()
        }
        for label, _, ((_, *rows), peak) in in_turns(calls):
            seconds, rollout = (median(row[key] for row in rows) for key in ("seconds", "rollout_seconds"))
            shares = [
                row["waiting_seconds"] / row["rollout_seconds"] for row in rows if "waiting_seconds" in row
            ]
            waiting = f"{median(shares):.0%}" if shares else ""
            ours = ours or seconds
            print(
                f"| {label} | {seconds:.1f} | {seconds / ours:.2f} | {rollout:.1f} | {waiting} "
                f"| {peak / 2**30:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
