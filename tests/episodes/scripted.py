"""Whole runs in which the model's turns follow a script. Its passes, cache and log-probs are all real."""

from contextlib import contextmanager
from unittest import mock

import torch

from tests.tiny import byte_tokenizer, tiny_model
from tests.tuning import logged, tune
from tetherlm.rollout.generation import Generation


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def call(name="add", arguments='{"a": 1, "b": 2}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def model_for(tokenizer, **overrides):
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return tiny_model(vocab_size=300, max_position_embeddings=4096, num_hidden_layers=1, **ids | overrides)


@contextmanager
def speaking(turns):
    """Each episode's nth turn is the ids `turns[n]`, whatever is sampled."""
    add_sampled = Generation.add_sampled

    def scripted(live, token, logp):
        earlier_turns = sum(first > second for first, second in zip(live.mask, live.mask[1:], strict=False))
        add_sampled(live, turns[earlier_turns][len(live.turn)], logp)

    with mock.patch.object(Generation, "add_sampled", scripted):
        yield


def ids_of(turns, tokenizer):
    return [
        [*tokenizer.encode(turn), tokenizer.eos_token_id] if isinstance(turn, str) else turn for turn in turns
    ]


def play(folder, turns, tokenizer=None, model=None, **options):
    """One step on two episodes: the first one's line of samples.jsonl, and the step's metrics."""
    tokenizer = tokenizer or byte_tokenizer("qwen2_5")
    defaults = {
        "prompts": ["hi"],
        "reward": "finished",
        "num_generations": 2,
        "max_steps": 1,
        "max_completion_length": 400,
    }
    with speaking(ids_of(turns, tokenizer)), torch.random.fork_rng():
        tune(model or model_for(tokenizer), folder, tokenizer=tokenizer, **defaults | options)
    return logged(folder, "samples")[0], logged(folder)[-1]


def inserted_text(sample, tokenizer):
    pairs = zip(sample["completion_ids"], sample["completion_mask"], strict=True)
    return tokenizer.decode([token for token, sampled in pairs if not sampled])
