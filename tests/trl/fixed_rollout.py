"""The drop-in on a rollout that is given, not sampled."""

import copy
import tempfile

import huggingface_hub.constants
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

from tetherlm.trl import GRPOConfig, GRPOTrainer

# TRL reports each trainer that is built to the Hub.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

# transformers 5.23 renamed it.
CHECKPOINTING = next(
    filter(GRPOConfig.__dataclass_fields__.get, ["activation_checkpointing", "gradient_checkpointing"])
)
QUIET_CPU = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "shuffle_dataset": False,
    "dataloader_pin_memory": False,
}


class _KeepGradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradient = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }


def fixed_trainer(
    folder, policy, reference, tokenizer, prompt_ids, completion_ids, rewards, *, tool_masks=None, **options
):
    """A drop-in that takes one step on this rollout. With no `reference`, it makes its own."""
    rows = len(completion_ids)
    group_size = rows // len(prompt_ids)

    def rollout(prompts, trainer):
        return {
            "prompt_ids": [list(ids) for ids in prompt_ids for _ in range(group_size)],
            "completion_ids": [list(ids) for ids in completion_ids],
            "logprobs": None,
        } | ({"env_mask": tool_masks} if tool_masks else {})

    def given(**kwargs):
        return list(rewards)

    settings = QUIET_CPU | {
        "num_generations": group_size,
        "per_device_train_batch_size": rows,
        "max_steps": 1,
        "max_grad_norm": 0.0,
    }
    trainer = GRPOTrainer(
        policy,
        given,
        GRPOConfig(str(folder), **settings | options),
        train_dataset=Dataset.from_dict({"prompt": ["given"] * len(prompt_ids)}),
        processing_class=tokenizer,
        rollout_func=rollout,
    )
    trainer.remove_callback(PrinterCallback)
    if reference is not None and trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(reference.state_dict())
    return trainer


def drop_in_gradient(policy, reference, tokenizer, prompt_ids, completion_ids, rewards, **options):
    """The unclipped gradient of one step's loss, by parameter name. The models are left as they are.

    `prompt_ids` has one list a prompt. `completion_ids` and `rewards` have one entry a completion, in
    contiguous groups of equal size; None is unscored. A completion counts as truncated unless it ends
    with an end or pad id. `options` are `GRPOConfig`'s: kl, beta, loss_type, temperature,
    max_completion_length, mask_truncated_completions, scale_rewards and so on.
    """
    keep = _KeepGradient()
    with tempfile.TemporaryDirectory() as folder:
        trainer = fixed_trainer(
            folder,
            copy.deepcopy(policy),
            reference,
            tokenizer,
            prompt_ids,
            completion_ids,
            rewards,
            **options,
        )
        trainer.add_callback(keep)
        trainer.train()
    return keep.gradient
