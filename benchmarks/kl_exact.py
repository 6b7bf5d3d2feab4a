"""The parts of kl.py that list every completion, and so know the true gradient and the true optimum."""

import tempfile
from functools import partial
from itertools import product
from statistics import median

import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback

from tests import enumerable
from tetherlm.ops.loss import Objective

CHOICES = ("k1-reward", "k3-ratio-loss", "k3-loss", "k3-reward")
# The deviation of the noise that takes the reference's logits to the policy's.
DISTANCES = (0.3, 1.0)
TOKENS, LENGTH, POLICIES, GROUP_SIZE, GROUPS = 4, 5, 20, 8, 200

SEQUENCES = torch.tensor(list(product(range(TOKENS), repeat=LENGTH)))
_PREFIXES = {
    prefix: row
    for row, prefix in enumerate(p for length in range(LENGTH) for p in product(range(TOKENS), repeat=length))
}
# A policy is a table of logits with a row for each prefix. These are the rows that each sequence visits.
ROWS = torch.tensor([[_PREFIXES[tuple(ids[:at])] for at in range(LENGTH)] for ids in SEQUENCES.tolist()])


def gradient_errors(kl, distance):
    """Medians over random policies: the KL, and its gradient's relative bias and variance."""
    results = [_errors(kl, distance, seed) for seed in range(POLICIES)]
    return [median(column) for column in zip(*results, strict=True)]


def _errors(kl, distance, seed):
    torch.manual_seed(seed)
    reference = torch.randn(len(_PREFIXES), TOKENS, dtype=torch.float64)
    policy = (reference + distance * torch.randn_like(reference)).requires_grad_()
    logps, ref_logps = (logits.log_softmax(1)[ROWS, SEQUENCES] for logits in (policy, reference))
    chances = logps.sum(1).exp()
    divergence = (chances * (logps - ref_logps).sum(1)).sum()
    (exact,) = torch.autograd.grad(divergence, policy, retain_graph=True)

    def estimate(chosen, weights):
        objective, mask = Objective(kl, beta=1.0), torch.ones(len(chosen), LENGTH, dtype=torch.bool)
        own, theirs = logps[chosen], ref_logps[chosen]
        advantages = objective.advantages(0 * weights, own, theirs, mask, mask[:, 0], len(chosen))
        loss, _ = objective.loss(own, own.detach(), theirs, advantages, mask, weights)
        return torch.autograd.grad(loss, policy, retain_graph=True)[0]

    expected = estimate(torch.arange(len(SEQUENCES)), chances.detach())
    # A group's mean holds each member's own value, which shrinks advantages by this known factor.
    shrinking = 1 - 1 / GROUP_SIZE if kl.endswith("-reward") else 1
    weights = torch.full((GROUP_SIZE,), 1 / GROUP_SIZE / shrinking, dtype=torch.float64)
    groups = torch.multinomial(chances, GROUPS * GROUP_SIZE, replacement=True).view(GROUPS, -1)
    variance = sum((estimate(group, weights) - expected).square().sum() for group in groups) / GROUPS
    size = exact.norm()
    return divergence.item(), ((expected - exact).norm() / size).item(), (variance / size**2).item()


def _ours(kl, seed, **options):
    with tempfile.TemporaryDirectory() as folder:
        reference = enumerable.save_reference(f"{folder}/reference")
        _, policy = enumerable.train(reference, f"{folder}/run", kl=kl, seed=seed, **options)
        return enumerable.distance_from_optimum(policy)


def _stock(trainer_class, config_class, seed, **options):
    settings = dict(enumerable.SETTINGS)
    prompts = settings.pop("prompts_per_step")
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(
            f"{folder}/run",
            per_device_train_batch_size=prompts * settings["num_generations"],
            seed=seed,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            dataloader_pin_memory=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **settings | options,
        )
        reference = enumerable.save_reference(f"{folder}/reference")
        dataset = Dataset.from_dict({"prompt": ["c"] * prompts})
        trainer = trainer_class(reference, enumerable.reward, config, train_dataset=dataset)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return enumerable.distance_from_optimum(trainer.model)


TRAINERS = {kl: (f"tetherlm, `{kl}`", partial(_ours, kl)) for kl in CHOICES} | {
    "bfloat16": ("tetherlm, `k1-reward` in bfloat16", partial(_ours, "k1-reward", dtype="bfloat16")),
    "trl-rloo": ("TRL's RLOOTrainer", partial(_stock, trl.RLOOTrainer, trl.RLOOConfig)),
    "trl-grpo": (
        "TRL's GRPOTrainer",
        partial(_stock, trl.GRPOTrainer, trl.GRPOConfig, scale_rewards="none", loss_type="dr_grpo"),
    ),
}
