"""Teach a small model to use a calculator: python examples/calculator.py

A few supervised examples show it what a call looks like. GRPO then teaches it which numbers to pass, in
questions that the examples did not cover. The tool gets two integers: nothing that the model writes is run
as code.
"""

import random

from transformers.utils import get_json_schema

import tetherlm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = "What is {a} times {b}?"
STORIES = [
    "Shop {c} has {a} boxes of {b} nails. How many nails is that?",
    "A train on line {c} makes {a} trips of {b} km. How far does it go?",
    "There are {a} rows of {b} seats in hall {c}. How many seats are there?",
    "{a} people each pay {b} euros for room {c}. What is the total?",
]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One.
        b: The other.
    """
    return int(a) * int(b)


def problems(count, wordings, seed):
    chance = random.Random(seed)
    for _ in range(count):
        a, b, c = chance.randint(100, 999), chance.randint(100, 999), chance.randint(2, 99)
        yield {"prompt": chance.choice(wordings).format(a=a, b=b, c=c), "answer": str(a * b), "a": a, "b": b}


def worked_example(problem):
    call = {"name": "multiply", "arguments": {"a": problem["a"], "b": problem["b"]}}
    messages = [
        {"role": "user", "content": problem["prompt"]},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": "multiply", "content": problem["answer"]},
        {"role": "assistant", "content": f"The answer is {problem['answer']}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(multiply)]}


def main():
    task = {
        "tools": [multiply],
        "reward": "number",
        "max_tool_calling_iterations": 1,
        "max_completion_length": 80,
        "chat_template_path": "chatml-tools",  # This model's own template knows no tools.
    }
    supervised = tetherlm.train_sft(
        model=MODEL,
        examples=list(map(worked_example, problems(64, [PLAIN], seed=0))),
        chat_template_path="chatml-tools",
        learning_rate=1e-4,
        output_dir="runs/calculator-sft",
    )
    tuned = tetherlm.train_grpo(
        model=supervised.model_dir,
        prompts=list(problems(60, STORIES, seed=1)),
        prompts_per_step=4,
        num_generations=6,
        learning_rate=2e-5,
        beta=0.02,
        output_dir="runs/calculator-grpo",
        **task,
    )
    held_out = list(problems(50, [PLAIN, *STORIES], seed=2))
    for stage, model in (
        ("At first", MODEL),
        ("After sft", supervised.model_dir),
        ("After grpo", tuned.model_dir),
    ):
        result = tetherlm.evaluate(model=model, prompts=held_out, temperature=0, **task)
        example = result["examples"][0]
        print(
            f"{stage}: {result['greedy']['reward']:.0%} right. {example['prompt']} {example['completion']!r}"
        )


if __name__ == "__main__":
    main()
