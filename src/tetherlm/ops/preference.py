"""DPO's loss for one preference pair, and the figures that are logged beside it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


class PairScores(NamedTuple):
    """A reply's reward is beta times its log-ratio to the reference. A tie is half right."""

    loss: Tensor
    accuracy: Tensor
    margin: Tensor
    chosen_reward: Tensor
    rejected_reward: Tensor


def pair_scores(
    chosen: Tensor, rejected: Tensor, beta: float, loss_type: Literal["sigmoid", "ipo"]
) -> PairScores:
    """`chosen` and `rejected` hold each token's log-prob under the policy, less that under the reference."""
    chosen_reward, rejected_reward = beta * chosen.sum(), beta * rejected.sum()
    margin = chosen_reward - rejected_reward
    if loss_type == "ipo":
        loss = torch.square(chosen.mean() - rejected.mean() - 1 / (2 * beta))
    else:
        loss = -logsigmoid(margin)
    return PairScores(loss, (margin.sign() + 1) / 2, margin, chosen_reward, rejected_reward)
