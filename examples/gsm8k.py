"""The usual GSM8K recipe, with reasoning and answer in XML tags, on one GPU: python examples/gsm8k.py

It needs the `datasets` package, unless --train and --test name files. To try it on a CPU:
    python examples/gsm8k.py --model HuggingFaceTB/SmolLM2-135M-Instruct --small
"""

import argparse
import re

import tetherlm

SYSTEM_PROMPT = """Lay out every reply like this:
<reasoning>
your steps
</reasoning>
<answer>
the number alone
</answer>"""
TAGS = ("<reasoning>", "</reasoning>", "<answer>", "</answer>")


def tagged_answer(reply):
    found = re.findall(r"<answer>(.*?)</answer>", reply, re.DOTALL)
    return found[-1].strip().replace(",", "") if found else ""


def correct(completions, answer):
    """GSM8K's `answer` is a worked solution, with the number after ####."""
    wanted = [solution.rpartition("####")[2].strip().replace(",", "") for solution in answer]
    return [float(tagged_answer(reply) == number) for reply, number in zip(completions, wanted, strict=True)]


def is_integer(completions):
    return [float(bool(re.fullmatch(r"-?\d+", tagged_answer(reply)))) for reply in completions]


def exact_layout(completions):
    layout = r"<reasoning>\n.+\n</reasoning>\n<answer>\n.+\n</answer>\n?"
    return [float(bool(re.fullmatch(layout, reply, re.DOTALL))) for reply in completions]


def tags_in_order(completions):
    return [float(bool(re.search(".*".join(TAGS), reply, re.DOTALL))) for reply in completions]


def tags_once(completions):
    """Partial credit, which is all that a small model earns at first."""
    return [sum(reply.count(tag) == 1 for tag in TAGS) / len(TAGS) for reply in completions]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="Qwen/Qwen2.5-1.5B-Instruct")
    parser.add_argument("--train", help="a file of GSM8K rows, in place of the download")
    parser.add_argument("--test", help="another, held out")
    parser.add_argument("--small", action="store_true", help="two short steps and no evaluation")
    options = parser.parse_args()

    train, test = options.train, options.test
    if train is None:
        from datasets import load_dataset

        train, test = load_dataset("openai/gsm8k", "main", split=["train", "test"])

    full = {"prompts_per_step": 4, "num_generations": 16, "max_completion_length": 768}
    full |= {"eval_prompts": test, "eval_steps": 500} if test else {}
    small = {"max_steps": 2, "prompts_per_step": 2, "num_generations": 4, "max_completion_length": 64}
    result = tetherlm.train_grpo(
        model=options.model,
        prompts=train,
        system_prompt=SYSTEM_PROMPT,
        reward=[correct, is_integer, exact_layout, tags_in_order, tags_once],
        reward_weights=[2, 0.5, 0.5, 0.5, 0.5],
        pass_reward="correct",
        learning_rate=5e-6,
        lr_scheduler_type="cosine",
        warmup_ratio=0.1,
        adam_beta1=0.9,
        adam_beta2=0.99,
        weight_decay=0.1,
        max_grad_norm=0.1,
        beta=0.01,
        output_dir="runs/gsm8k-small" if options.small else "runs/gsm8k",
        **(small if options.small else full),
    )
    print(f"See {result.report}")


if __name__ == "__main__":
    main()
