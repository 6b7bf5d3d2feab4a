"""Trains the drop-in and a stock GRPOTrainer side by side. Also run as a script, once a process."""

import copy
import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback

import tetherlm.trl
from tests.tiny import stock_logps, tiny_model, tiny_tokenizer
from tests.trl.fixed_rollout import CHECKPOINTING, QUIET_CPU

BETA = 0.5
PROMPTS = ["1+1?", "what is 12+30?", "a", "add 7 and 8:", "2+2", "say it", "9?", "why not 3"]
# Plain SGD keeps the gradient's scale, which Adam would hide.
COMMON = QUIET_CPU | {
    "max_steps": 4,
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 5,
    "optim": "sgd",
    "learning_rate": 0.3,
    "lr_scheduler_type": "constant",
    "scale_rewards": "none",
    "loss_type": "dr_grpo",
    "disable_dropout": True,
    CHECKPOINTING: False,
}
# One token in seven ends a completion, so that lengths differ.
END_IDS = [1, 5, 12, 19, 26, 33]


def low_ids(completion_ids, **kwargs):
    return [sum(token < 20 for token in ids) / 3 for ids in completion_ids]


def odd_start_or_none(completion_ids, **kwargs):
    return [None if ids[0] % 3 == 0 or ids[0] > 40 else ids[0] % 2 for ids in completion_ids]


def short_or_none(completion_ids, **kwargs):
    return [None if ids[0] % 3 == 0 or ids[-1] % 4 == 0 else 1 / len(ids) for ids in completion_ids]


# Two processes: 6 rows each in groups of 4, so the middle group is split across them.
TWO_PROCESS_CASES = {
    "split groups": {"per_device_train_batch_size": 6},
    "everything at once": {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_iterations": 2,
        "lora": True,
        "rewards": [odd_start_or_none, short_or_none],
        "reward_weights": [0.5, 2.0],
    },
}


def starting_model():
    model = tiny_model()
    model.generation_config.eos_token_id = END_IDS
    return model


def build(library, model, rewards, folder, *, lora=False, **options):
    trainer = library.GRPOTrainer(
        model=model,
        reward_funcs=list(rewards),
        args=library.GRPOConfig(str(folder), **COMMON | options),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS * 2}),
        eval_dataset=Dataset.from_dict({"prompt": PROMPTS[:4]}),
        processing_class=tiny_tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def largest_gap(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def train(trainer):
    """The trained weights, and how far they moved."""
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    return trainer.model.state_dict(), largest_gap(before, trainer.model.state_dict())


def compare_with_kl_in_reward_function(folder, *, kl="k1-reward", rewards=(low_ids,), **options):
    """The stock trainer has beta 0, and one more reward: -beta * KL by the plain forward, row by row."""
    reference, tokenizer = starting_model(), tiny_tokenizer()
    temperature = options.get("temperature", 1.0)
    penalties = []

    @torch.no_grad()
    def minus_kl(prompts, completion_ids, **kwargs):
        others = zip(*(reward(completion_ids) for reward in rewards), strict=True)
        values = []
        for prompt, ids, scores in zip(prompts, completion_ids, others, strict=True):
            row = (tokenizer(prompt)["input_ids"], ids, temperature)
            d = stock_logps(stock.model, *row) - stock_logps(reference, *row)
            penalty = (d if kl == "k1-reward" else (-d).exp() + d - 1).sum().item()
            values.append(None if all(score is None for score in scores) else -BETA * penalty)
        penalties.extend(values)
        return values

    weights = [*options.get("reward_weights", [1.0] * len(rewards)), 1.0]
    stock_options = options | {"beta": 0.0, "reward_weights": weights}
    stock = build(trl, starting_model(), [*rewards, minus_kl], folder, **stock_options)
    expected, moved = train(stock)
    ours = build(tetherlm.trl, starting_model(), rewards, folder, beta=BETA, kl=kl, **options)
    return {
        "gap": largest_gap(train(ours)[0], expected),
        "moved": moved,
        "largest_penalty": max(abs(value) for value in penalties if value is not None),
        "unscored": penalties.count(None),
        "logged_advantage_gap": max(
            abs(a - b) for a, b in zip(ours._logs["advantages"], stock._logs["advantages"], strict=True)
        ),
        "processes": ours.accelerator.num_processes,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {name: compare_with_kl_in_reward_function(folder, **c) for name, c in TWO_PROCESS_CASES.items()}
    (folder / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
