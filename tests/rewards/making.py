"""Reward sets and batches with default fields."""

from tetherlm.rewards.reward_set import RewardBatch, RewardSet
from tetherlm.settings import TaskOptions


def reward_set(*rewards, environment_rewards=(), files=None, environment_factory=None, **options):
    settings = TaskOptions.parse({"prompts": "unused", "reward": list(rewards) or "length", **options})
    settings = settings.model_copy(
        update={"reward": list(rewards) or None, "environment_factory": environment_factory}
    )
    return RewardSet(settings, environment_rewards=environment_rewards, files=files)


def batch(*completions, answer=None, **fields):
    rows = len(completions)
    defaults = {
        "prompts": ["question"] * rows,
        "completion_ids": [[ord(character) for character in text] for text in completions],
        "finished": [True] * rows,
        "columns": [{} if answer is None else {"answer": answer}] * rows,
        "locations": [f"tasks.jsonl, line {row + 1}" for row in range(rows)],
        "step": 3,
        "max_steps": 10,
    }
    return RewardBatch(completions=list(completions), **defaults | fields)
