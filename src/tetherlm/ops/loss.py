"""GRPO's loss, for every KL choice. Log-probs and masks are `(B, T)`; advantages and weights `(B,)`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tetherlm.kl import _k3
from tetherlm.ops.advantages import penalise, reward_penalty
from tetherlm.settings import in_reward


@dataclass(frozen=True)
class Objective:
    """Maximise reward - beta * KL(policy || reference), with the KL estimated and placed as `kl` says."""

    kl: str
    beta: float
    epsilon: float = 0.2
    epsilon_high: float = 0.2
    # CISPO caps a token's weight at `epsilon_high` itself, and keeps its gradient.
    cispo: bool = False
    # GSPO gives every token the geometric mean of its episode's ratios.
    by_sequence: bool = False

    @property
    def penalises_rewards(self) -> bool:
        return self.beta > 0 and in_reward(self.kl)

    def advantages(
        self,
        centred: Tensor,
        logps: Tensor,
        ref_logps: Tensor,
        mask: Tensor,
        counted: Tensor,
        group_size: int,
    ) -> Tensor:
        """`centred` rewards of whole groups, less the KL if it goes there. Only `counted` rows take part."""
        if not self.penalises_rewards:
            return centred
        penalty = reward_penalty(self.kl, logps, ref_logps, mask)
        return penalise(centred, penalty.to(centred.dtype), counted, group_size, self.beta)

    def loss(
        self,
        logps: Tensor,
        old_logps: Tensor,
        ref_logps: Tensor,
        advantages: Tensor,
        mask: Tensor,
        weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The scalar to minimise, and the number of clipped tokens. Only `logps` carries a gradient.

        The loss is a weighted sum over rows, so micro-batches and processes simply add up.
        """
        # Masking before exp keeps an overflow at a masked position out of the gradient.
        log_ratio = torch.where(mask, logps - old_logps, 0)
        ratio = weight = log_ratio.exp()
        if self.by_sequence:
            weight = (log_ratio.sum(1) / mask.sum(1).clamp(min=1)).exp()[:, None]
        if self.cispo:
            clipped = (weight > self.epsilon_high) & (advantages[:, None] > 0)
            per_token = (
                -weight.clamp(max=self.epsilon_high).detach() * advantages[:, None] * logps.where(mask, 0)
            )
        else:
            gain = weight * advantages[:, None]
            clipped_gain = weight.clamp(1 - self.epsilon, 1 + self.epsilon_high) * advantages[:, None]
            clipped = clipped_gain < gain
            per_token = -torch.where(clipped, clipped_gain, gain)
        if self.beta > 0 and not in_reward(self.kl):
            k3 = _k3(torch.where(mask, logps - ref_logps, 0))
            per_token = per_token + self.beta * (k3 * ratio if self.kl == "k3-ratio-loss" else k3)
        return ((per_token * mask).sum(1) * weights).sum(), (clipped & mask).sum()


def row_weights(lengths: Tensor, loss_type: str, max_completion_length: int) -> Tensor:
    """What each row's token losses are multiplied by, from the trained lengths of all of a step's rows."""
    if loss_type == "grpo":
        return 1 / (lengths.clamp(min=1) * len(lengths))
    divisor = len(lengths) * max_completion_length if loss_type == "dr_grpo" else max(1, int(lengths.sum()))
    return torch.full(lengths.shape, 1 / divisor)
