"""Next-token training, for `sft` and `pretrain`. Every process passes all of a batch, and takes its share."""

import torch

from tetherlm.ops.episode import Episode
from tetherlm.trainer.trainer import Trainer


def cross_entropy_step(trainer: Trainer, episodes: list[Episode], learning_rate: float) -> dict[str, float]:
    """Lowers the mean, over the marked tokens, of their negative log-probs."""
    tokens = sum(episode.sampled_count for episode in episodes)
    groups = [[episode] for episode in trainer.world.share(episodes)]
    trainer.forward_backward(groups, lambda _, logprobs: -logprobs[0].sum() / tokens)
    return trainer.optim_step(learning_rate)


def summed_cross_entropy(trainer: Trainer, episodes: list[Episode]) -> float:
    logprobs = [group[0] for group in trainer.logprobs([[one] for one in trainer.world.share(episodes)])]
    return -sum(trainer.world.gather(lambda: torch.cat(logprobs).sum().item() if logprobs else 0.0))
