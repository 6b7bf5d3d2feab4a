"""What follows the output layer: scale, soft cap and temperature, and sums over a tile of the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """Turns the output layer's raw product into logits: cap * tanh(scale * raw / cap) / temperature."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def __call__(self, raw: Tensor) -> Tensor:
        """A new float32 tensor."""
        if self.cap is None:
            return raw.float() * (self.scale / self.temperature)
        return torch.tanh(raw.float() * (self.scale / self.cap)) * (self.cap / self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative for the raw product, where that gave these logits."""
        slope = self.scale / self.temperature
        return slope if self.cap is None else slope * (1 - (logits * (self.temperature / self.cap)).square())


def tile_sums(raw: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
    """`(3, N)` float32 for a tile `raw (N, C)`; `targets (N,)` count from the tile's first column.

    The rows are the logits' logsumexp, their mean under the tile's own softmax, and the target's logit,
    which is 0 for a target outside the tile.
    """
    logits = transform(raw)
    columns, inside = _target_columns(targets, raw.shape[1])
    picked = torch.where(inside, logits.gather(1, columns), 0)
    top = logits.amax(1, keepdim=True)
    weights = logits.sub_(top).exp()
    total = weights.sum(1, keepdim=True)
    mean = weights.mul_(logits).sum(1, keepdim=True) / total
    return torch.cat([top + total.log(), top + mean, picked], 1).T


def tile_gradient(
    raw: Tensor, targets: Tensor, logsumexp: Tensor, grad: Tensor, transform: LogitTransform
) -> Tensor:
    """`(N, C)` in `raw`'s dtype: the gradient of sum(grad * log-probs) for this tile. May overwrite `raw`.

    `logsumexp (N,)` is over the whole vocabulary.
    """
    logits = transform(raw)
    slope = grad[:, None] * transform.slope(logits)
    columns, inside = _target_columns(targets, raw.shape[1])
    surplus = logits.sub_(logsumexp[:, None]).exp_().scatter_add_(1, columns, -inside.float())
    return surplus.mul_(-slope).to(raw.dtype)


def _target_columns(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    columns = targets.clamp(0, width - 1)
    return columns[:, None], (columns == targets)[:, None]
