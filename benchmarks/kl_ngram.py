"""The part of kl.py on a character trigram model, where dynamic programming gives every figure exactly."""

import tempfile
from itertools import product
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from transformers.modeling_outputs import BaseModelOutput

import tetherlm
from tetherlm.jobs.grpo.step import GrpoJob
from tetherlm.ngram import NgramModel

PROMPT, WORD, PAY = "The ", "love", 0.2
LENGTHS, BETAS = (12, 24, 48), (0.05, 0.075, 0.1)
GROUPS = 16
SETTINGS = {"num_generations": 8, "max_steps": 400, "learning_rate": 1e-3, "lr_scheduler_type": "linear"}
# The runs that compare lags are smaller, since there are 15 of them.
STALE_LENGTH, STALE_BETA, STALE_SETTINGS = 24, 0.05, {"prompts_per_step": 2, "num_generations": 16}


class Task:
    """A state is the last three tokens, so it also tells whether the next one completes the word."""

    def __init__(self, folder, length):
        self.folder, self.length = str(folder), length
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.word, self.start = (tuple(self.tokenizer.encode(text)) for text in (WORD, PROMPT[-3:]))
        self.reference = log_table(AutoModelForCausalLM.from_pretrained(folder))

    def reward(self, completion_ids, **_):
        return [
            PAY * sum(tuple(ids[at : at + 4]) == self.word for at in range(len(ids)))
            for ids in completion_ids
        ]

    def measure(self, table):
        """The expected reward and the KL of the policy with these log-probs."""
        chances = table.exp()
        divergence = (chances * (table - self.reference)).sum(3)
        state, reward, kl = torch.zeros(chances.shape[:3]), 0.0, 0.0
        state[self.start] = 1
        for _ in range(self.length):
            reward += PAY * (state[self.word[:3]] * chances[self.word]).item()
            kl += (state * divergence).sum().item()
            state = torch.einsum("abc,abcd->bcd", state, chances)
            state[:, :, self.tokenizer.eos_token_id] = 0
        return {"reward": reward, "kl": kl}

    def optimum(self, beta):
        """Its reward and KL, from the normaliser of reference * exp(reward / beta) and that one's slope."""
        low, middle, high = (self._log_normaliser(1 / beta + step) for step in (-1e-4, 0, 1e-4))
        reward = (high - low) / 2e-4
        return {"reward": reward, "kl": reward / beta - middle}

    def _log_normaliser(self, inverse_beta):
        weights = self.reference.double().softmax(3)
        weights[self.word] *= torch.tensor(PAY * inverse_beta, dtype=torch.float64).exp()
        ahead = torch.ones(weights.shape[:3], dtype=torch.float64)
        for _ in range(self.length):
            ahead[:, :, self.tokenizer.eos_token_id] = 1
            ahead = torch.einsum("abcd,bcd->abc", weights, ahead)
        return ahead[self.start].log().item()


@torch.no_grad()
def log_table(model):
    """`(V, V, V, V)`: the next token's log-probs after each three."""
    size = model.config.vocab_size
    contexts = torch.tensor(list(product(range(size), repeat=3)))
    rows = [model(some, logits_to_keep=1).logits[:, 0].log_softmax(1) for some in contexts.split(2**14)]
    return torch.cat(rows).view(size, size, size, size)


def tune(task, kl, beta, seed, **changes):
    options = SETTINGS | {"max_completion_length": task.length, "beta": beta, "seed": seed} | changes
    with tempfile.TemporaryDirectory() as folder:
        if kl == "trl":
            return task.measure(log_table(_in_trl(task, folder, options)))
        result = tetherlm.train_grpo(
            model=task.folder,
            prompts=[PROMPT] * GROUPS,
            reward=task.reward,
            output_dir=folder,
            kl=kl,
            device="cpu",
            **options,
        )
        return task.measure(log_table(AutoModelForCausalLM.from_pretrained(result.model_dir)))


def tune_stale(task, lag, clips, seed):
    """With `clips`, PPO's clipped ratios to the sampler are added, which the trainer does only at beta 0."""
    with mock.patch.object(GrpoJob, "_clips_to_sampler", clips):
        return tune(task, "k1-reward", STALE_BETA, seed, max_staleness=lag, **STALE_SETTINGS)


class _WithBackbone(NgramModel):
    """TRL scores through a model's last hidden states."""

    def base_model(self, input_ids, attention_mask, **_):
        end, context = self.config.eos_token_id, self.config.context
        padded = torch.nn.functional.pad(
            input_ids.masked_fill(attention_mask == 0, end), (context - 1, 0), value=end
        )
        return BaseModelOutput(self.hidden(padded.unfold(1, context, 1)))


def _in_trl(task, folder, options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer import utils

    utils.transformers.NgramModel = _WithBackbone  # TRL looks a model's class up there.
    config = GRPOConfig(
        folder,
        per_device_train_batch_size=GROUPS * options["num_generations"],
        scale_rewards="none",
        loss_type="dr_grpo",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    prompts = Dataset.from_dict({"prompt": [PROMPT] * GROUPS})
    tokenizer = AutoTokenizer.from_pretrained(task.folder, padding_side="left")
    trainer = GRPOTrainer(task.folder, task.reward, config, prompts, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.model
