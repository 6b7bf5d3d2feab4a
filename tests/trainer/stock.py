"""Groups and a loss to train on, and the same training by stock transformers with torch's AdamW."""

import torch

from tests.tiny import END, stock_logps
from tetherlm import Episode

GROUPS = [
    [Episode([4, 5, 6], [7, 8, END]), Episode([4, 5, 6], [7, 9, 10, 11]), Episode([4, 5, 6], [END])],
    [Episode([12], [13, 14, 15, 16, 17], [1, 0, 0, 1, 1]), Episode([12, 13], [18, END])],
    [Episode([4, 5, 19], [20, 21])],
]
ADAM = {"weight_decay": 0.1, "adam_beta1": 0.8, "adam_epsilon": 1e-4, "max_grad_norm": 2.0, "device": "cpu"}


def coupled(index, logprobs):
    """Each episode's gradient depends on the others of its group."""
    sums = torch.stack([one.sum() for one in logprobs])
    return sums.logsumexp(0) - 0.5 * sums[0] + 0.1 * logprobs[-1][0] ** 2


def stock_logprobs(model, group, temperature=1.0):
    every = (stock_logps(model, one.prompt_ids, one.completion_ids, temperature) for one in group)
    return [values[torch.tensor(one.mask)] for values, one in zip(every, group, strict=True)]


def stock_steps(model, steps, learning_rate=0.01):
    """Trains `model` on GROUPS in place, and returns each step's loss and gradient norm."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    by_decay = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (0, 1)
    ]
    adam, found = torch.optim.AdamW(by_decay, learning_rate, betas=(0.8, 0.999), eps=1e-4), []
    for _ in range(steps):
        loss = sum(coupled(index, stock_logprobs(model, group)) for index, group in enumerate(GROUPS))
        loss.backward()
        found.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 2.0).item()))
        adam.step()
        adam.zero_grad()
    return found


def assert_same_model(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-4)
