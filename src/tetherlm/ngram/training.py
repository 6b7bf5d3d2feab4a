"""The n-gram model's loss, on windows `(B, context + 1)` whose last column is the label."""

import torch
from torch import Tensor

from tetherlm.ngram.model import NgramModel

# Without these two, the model is too sure that what it has not seen cannot happen.
WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.008
SHORTEN_EVERY = 128


def label_logps(model: NgramModel, windows: Tensor) -> Tensor:
    """`(B,)`. Only their gradient is smoothed, so the loss that is logged stays in nats per token."""
    contexts, inverse = _unique_rows(windows[:, :-1], model.config.vocab_size)
    all_logps = model.lm_head(model.hidden(contexts)).float().log_softmax(1)
    logps = all_logps.flatten().index_select(0, inverse * all_logps.shape[1] + windows[:, -1])
    if not logps.requires_grad:
        return logps
    towards_uniform = all_logps.mean(1).index_select(0, inverse) - logps
    return logps + _LABEL_SMOOTHING * (towards_uniform - towards_uniform.detach())


def shorten_some(windows: Tensor, end_id: int, step: int) -> None:
    """Makes a few windows look like a document's start, so that a short prompt is not new to the model."""
    some = windows[step % SHORTEN_EVERY :: SHORTEN_EVERY]
    rows = torch.arange(len(some))
    some[rows, (rows + step) % (windows.shape[1] - 1)] = end_id


def _unique_rows(contexts: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The distinct rows, and each row's place among them. In a batch of characters, most rows repeat."""
    if vocab_size ** contexts.shape[1] >= 2**63:
        return contexts, torch.arange(len(contexts), device=contexts.device)
    powers = vocab_size ** torch.arange(contexts.shape[1], device=contexts.device)
    numbers, inverse = (contexts * powers).sum(1).unique(return_inverse=True)
    return numbers[:, None] // powers % vocab_size, inverse
