"""Log-probs of groups of episodes, and the gradient of a loss on them, a micro-batch at a time."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tetherlm.errors import InputError, RunError
from tetherlm.memory.plan import Plan
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.episode import Episode
from tetherlm.ops.upload import upload
from tetherlm.progress import note_activity
from tetherlm.text import excerpt
from tetherlm.trainer.micro_batches import MicroBatch, least_sharing, micro_batches

Groups = Sequence[Sequence[Episode]]
# It gets a group's index and its episodes' log-probs, and may return 0 to leave the group out.
Loss = Callable[[int, list[Tensor]], Tensor | float]
# Each episode's log-probs, by its number among all of a call's episodes.
_LogProbs = dict[int, Tensor]


class Totals(NamedTuple):
    """Sums over some backward passes. `entropy` is summed over the `marked_tokens`."""

    loss: float = 0.0
    computed_tokens: int = 0
    entropy: float = 0.0
    marked_tokens: int = 0


class Scorer:
    """One attempt at one call, under one plan.

    The policy and the reference get the same micro-batches, so that equal weights give a KL of exactly 0.
    With `exact_kl`, each token's log-prob is replaced by the KL between the two at its position.
    """

    def __init__(
        self,
        policy: LanguageModel,
        reference: LanguageModel | None,
        groups: Groups,
        temperature: float,
        plan: Plan,
        exact_kl: bool = False,
    ) -> None:
        self._policy, self._reference, self._batcher = policy, reference, least_sharing(policy, reference)
        self._temperature, self._plan, self._exact_kl = float(temperature), plan, exact_kl
        self._episodes = [episode for group in groups for episode in group]
        ends = accumulate(map(len, groups))
        self._members = [range(end - len(group), end) for group, end in zip(groups, ends, strict=True)]
        self._group_of = [index for index, members in enumerate(self._members) for _ in members]
        # What `backward` has found. The tensors stay on the device, so that no pass waits for it.
        self._losses: dict[int, Tensor] = {}
        self._entropy = torch.zeros((), device=policy.device)
        self._computed_tokens = self._started = 0

    @torch.no_grad()
    def logprobs(self, of_reference: bool = False) -> list[list[Tensor]]:
        model = (self._reference if of_reference else None) or self._policy
        found: _LogProbs = {}
        for batch in self._batches(range(len(self._members))):
            found |= self._score(model, batch)[0]
        return [[found[number] for number in members] for members in self._members]

    def backward(self, loss: Loss, no_grad: Collection[int]) -> Totals:
        """Calls `loss` on every group, and adds its gradient for all but those in `no_grad`."""
        every = range(len(self._members))
        if any(isinstance(index, bool) or index not in every for index in no_grad):
            raise InputError(f"no_grad is {excerpt(no_grad)}. Give indices of groups, below {len(every)}.")
        with torch.no_grad():
            self._sum_of(loss, self._first_pass(self._batches(index for index in every if index in no_grad)))
        batches = self._batches(index for index in every if index not in no_grad)
        for batch in batches:
            if batch.has_whole_groups:
                self._backward_whole(loss, batch)
        self._backward_split(loss, [batch for batch in batches if not batch.has_whole_groups])
        return self._totals()

    def _totals(self) -> Totals:
        on_device = [
            upload(one, self._policy.device, torch.float64) for one in (self._entropy, *self._losses.values())
        ]
        entropy, *values = torch.stack(on_device).tolist()
        for index, value in zip(self._losses, values, strict=True):
            if not math.isfinite(value):
                raise RunError(
                    f"The loss of group {index} is {value}, so no gradient was added. Look for a "
                    "division by 0 or an overflow in it, or try a lower learning rate or float32."
                )
        marked = sum(episode.sampled_count for episode in self._episodes)
        return Totals(math.fsum(values), self._computed_tokens, entropy, marked)

    def _backward_whole(self, loss: Loss, batch: MicroBatch) -> None:
        logprobs = self._first_pass([batch])
        # Sharded processes make a backward pass together, even where a loss fails or has no gradient.
        total = next(iter(logprobs.values()))[:0].sum()
        try:
            total = total + self._sum_of(loss, logprobs)
        finally:
            total.backward()

    def _backward_split(self, loss: Loss, batches: list[MicroBatch]) -> None:
        """A group too large for one pass is scored first, and its loss differentiated for those values."""
        with torch.no_grad():
            values = {
                number: one.clone().requires_grad_() for number, one in self._first_pass(batches).items()
            }
        if isinstance(total := self._sum_of(loss, values), Tensor):
            total.backward()
        slopes = {number: one.grad for number, one in values.items() if one.grad is not None}
        for batch in batches:
            if wanted := slopes.keys() & batch.members:
                logprobs = self._score(self._policy, batch)[0]
                torch.stack([logprobs[one] @ slopes[one] for one in sorted(wanted)]).sum().backward()

    def _first_pass(self, batches: Iterable[MicroBatch]) -> _LogProbs:
        found: _LogProbs = {}
        for batch in batches:
            logprobs, entropies = self._score(self._policy, batch)
            found |= logprobs
            self._entropy += entropies.detach().sum()
            self._computed_tokens += self._policy.computed_tokens(
                [self._episodes[one] for one in batch.members]
            )
        return found

    def _sum_of(self, loss: Loss, logprobs: _LogProbs) -> Tensor | float:
        """The differentiable part of the losses of these whole groups."""
        terms = []
        for index in sorted({self._group_of[number] for number in logprobs}):
            value = _checked_loss(loss(index, [logprobs[number] for number in self._members[index]]), index)
            self._losses[index] = value.detach()
            terms += [value] * value.requires_grad
        return sum(terms)

    def _score(self, model: LanguageModel, batch: MicroBatch) -> tuple[_LogProbs, Tensor]:
        plan, episodes = self._plan, [self._episodes[number] for number in batch.members]
        self._started += len(episodes)
        task = "training on" if torch.is_grad_enabled() else "scoring"
        note_activity(
            f"{task} episodes, up to {min(self._started, len(self._episodes))} of {len(self._episodes)}"
        )
        checkpointing = batch.tokens > plan.checkpoint_above
        keeps_logits = plan.keeps_logits and not checkpointing
        arguments = episodes, self._temperature, plan.head_tile, checkpointing
        if self._exact_kl:
            assert self._reference
            values, entropies = model.exact_kl(self._reference, *arguments)
        else:
            values, entropies = model.score(*arguments, keeps_logits)
        by_episode = values.split([episode.sampled_count for episode in episodes])
        return dict(zip(batch.members, by_episode, strict=True)), entropies

    def _batches(self, groups: Iterable[int]) -> list[MicroBatch]:
        return micro_batches(
            self._batcher, self._episodes, [self._members[one] for one in groups], self._plan
        )


def _checked_loss(value: object, index: int) -> Tensor:
    subject = f"The loss of group {index} is"
    if isinstance(value, int | float):
        value = torch.tensor(float(value))
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
        shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else excerpt(value)
        raise InputError(f"{subject} {shown}. Return one number as a tensor, such as a sum of the log-probs.")
    if torch.is_grad_enabled() and not value.requires_grad and value != 0:
        raise InputError(
            f"{subject} {value.item():.3g}, and has no gradient. Compute it from the log-probs that "
            "the loss is given, without .item() or .detach(). To leave a group out, return 0."
        )
    return value.reshape(())
