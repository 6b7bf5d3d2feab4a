"""A task so small that every completion can be listed, so that its optimum is known exactly."""

from itertools import product

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import tetherlm
from tests.tiny import tiny_model

END, A, B, C = range(4)
PROMPT, LENGTH, BETA = [C], 3, 0.25
COMPLETIONS = [
    [*body, last]
    for length in range(LENGTH)
    for body in product((A, B, C), repeat=length)
    for last in (range(4) if length == LENGTH - 1 else [END])
]
SETTINGS = {
    "prompts_per_step": 8,
    "num_generations": 8,
    "max_completion_length": LENGTH,
    "beta": BETA,
    "max_steps": 200,
    "learning_rate": 5e-3,
    "lr_scheduler_type": "linear",
}


def reward(completion_ids, **_):
    """The best reward takes three particular tokens, and the second best only one."""
    return [1.0 if list(ids) == [A, A, A] else 0.7 if ids[0] == B else 0.0 for ids in completion_ids]


def model(seed=0, **overrides):
    shape = {"vocab_size": 4, "num_hidden_layers": 1, "initializer_range": 0.05}
    return tiny_model(seed=seed, pad_token_id=None, bos_token_id=None, eos_token_id=END, **shape | overrides)


def save_reference(folder, **overrides):
    core = Tokenizer(models.WordLevel({"<end>": END, "a": A, "b": B, "c": C}, unk_token="<end>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>").save_pretrained(
        folder
    )
    model(**overrides).save_pretrained(folder)
    return str(folder)


def log_probabilities(policy):
    """Of each of COMPLETIONS, by the stock forward."""
    ids = torch.tensor([PROMPT + ids + [END] * (LENGTH - len(ids)) for ids in COMPLETIONS])
    logps = policy(ids).logits[:, :-1].double().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return (logps * (torch.arange(LENGTH) < torch.tensor([[len(ids)] for ids in COMPLETIONS]))).sum(1)


@torch.no_grad()
def distance_from_optimum(policy, reference=None, rewarded=True):
    """Total variation from the distribution proportional to reference * exp(reward / beta)."""
    optimum = (
        log_probabilities(reference or model()) + torch.tensor(reward(COMPLETIONS)) * rewarded / BETA
    ).softmax(0)
    return (log_probabilities(policy).exp() - optimum).abs().sum().item() / 2


def train(reference_folder, output_dir, **options):
    """The whole trainer's result, and the model that it saved."""
    task = {"model": reference_folder, "prompts": ["c"] * 8, "reward": reward, "device": "cpu"}
    result = tetherlm.train_grpo(output_dir=output_dir, **task | SETTINGS | options)
    return result, AutoModelForCausalLM.from_pretrained(result.model_dir)
