"""KL penalties as plain tensor functions, for any trainer.

Below, d = policy - reference for each token. A masked position never
matters, even if it holds inf or NaN. Half-precision input is summed and returned in float32.
"""

import torch
from torch import Tensor

from tetherlm.errors import InputError

__all__ = [
    "KL_ESTIMATORS",
    "apply_kl_in_reward",
    "k1_kl_penalty_per_sequence",
    "k3_kl_penalty_per_sequence",
    "kl_penalty_per_sequence",
]

KL_ESTIMATORS = ("k1", "k3")


def k1_kl_penalty_per_sequence(policy_logps: Tensor, ref_logps: Tensor, completion_mask: Tensor) -> Tensor:
    """Returns `(B,)`: the sum of d over unmasked tokens. One sample of it may be negative.

    Args:
        policy_logps: `(B, T)`: each token's log-prob under the policy.
        ref_logps: `(B, T)`: its log-prob under the reference.
        completion_mask: `(B, T)`: nonzero for the tokens to count.
    """
    return _log_ratio(policy_logps, ref_logps, completion_mask).sum(-1)


def k3_kl_penalty_per_sequence(policy_logps: Tensor, ref_logps: Tensor, completion_mask: Tensor) -> Tensor:
    """Returns `(B,)`: the sum of exp(-d) + d - 1 over unmasked tokens, which is never negative.

    Args:
        policy_logps: `(B, T)`: each token's log-prob under the policy.
        ref_logps: `(B, T)`: its log-prob under the reference.
        completion_mask: `(B, T)`: nonzero for the tokens to count.
    """
    return _k3(_log_ratio(policy_logps, ref_logps, completion_mask)).sum(-1)


def kl_penalty_per_sequence(
    policy_logps: Tensor, ref_logps: Tensor, completion_mask: Tensor, estimator: str = "k1"
) -> Tensor:
    """Returns `(B,)`: the k1 or the k3 penalty.

    Args:
        policy_logps: `(B, T)`: each token's log-prob under the policy.
        ref_logps: `(B, T)`: its log-prob under the reference.
        completion_mask: `(B, T)`: nonzero for the tokens to count.
        estimator: "k1" or "k3".
    """
    if estimator not in KL_ESTIMATORS:
        raise InputError(f"Unknown KL estimator {estimator!r}. Use one of {KL_ESTIMATORS}.")
    penalty = k1_kl_penalty_per_sequence if estimator == "k1" else k3_kl_penalty_per_sequence
    return penalty(policy_logps, ref_logps, completion_mask)


def apply_kl_in_reward(advantages: Tensor, kl_penalty: Tensor, num_generations: int, coef: float) -> Tensor:
    """Returns `(B,)`: advantages - coef * (KL - its group's mean).

    For advantages that are centred and not scaled, this equals subtracting coef * KL from the rewards
    before centring.

    Args:
        advantages: `(B,)`, with each group's rows next to each other.
        kl_penalty: `(B,)`. Detach it: the gradient belongs to the log-probs that the result weights.
        num_generations: The number of rows in a group.
        coef: The weight of the KL, which TRL calls beta.
    """
    if advantages.ndim != 1 or advantages.shape != kl_penalty.shape:
        raise InputError(
            "advantages and kl_penalty must both have shape (B,), "
            f"but have {tuple(advantages.shape)} and {tuple(kl_penalty.shape)}."
        )
    if num_generations < 1 or len(advantages) % num_generations:
        raise InputError(
            f"num_generations must be positive and divide the {len(advantages)} rows, not {num_generations}."
        )
    if coef == 0:
        return advantages
    groups = _at_least_float32(kl_penalty).reshape(-1, num_generations)
    return _at_least_float32(advantages) - coef * (groups - groups.mean(1, keepdim=True)).flatten()


def _k3(log_ratio: Tensor) -> Tensor:
    # expm1 keeps the digits that exp(-d) - 1 loses near d = 0.
    return (torch.expm1(-log_ratio) + log_ratio).clamp(min=0)


def _log_ratio(policy_logps: Tensor, ref_logps: Tensor, mask: Tensor) -> Tensor:
    if policy_logps.ndim != 2 or not policy_logps.shape == ref_logps.shape == mask.shape:
        raise InputError(
            "policy_logps, ref_logps and completion_mask must all have one shape (B, T), but have "
            f"{tuple(policy_logps.shape)}, {tuple(ref_logps.shape)} and {tuple(mask.shape)}."
        )
    return torch.where(mask != 0, _at_least_float32(policy_logps) - _at_least_float32(ref_logps), 0)


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
