"""GRPO's gradient for a rollout, a micro-batch at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tetherlm.episodes.groups import Sample, SampledGroup, micro_batches, samples_of, token_ids, tokens_in
from tetherlm.memory.planner import Plan
from tetherlm.models.language_model import LanguageModel
from tetherlm.ops.advantages import reward_advantages
from tetherlm.ops.loss import Objective, row_weights
from tetherlm.settings import GrpoSettings


class Totals(NamedTuple):
    loss: float
    clipped_tokens: int


def weigh(groups: list[SampledGroup], settings: GrpoSettings) -> None:
    """Sets what depends on the whole rollout, of all processes: centred rewards, and the loss's divisor."""
    samples = samples_of(groups)
    rewards = torch.tensor(
        [math.nan if one.reward is None else one.reward for one in samples], dtype=torch.float64
    )
    centred = reward_advantages(rewards, settings.num_generations, settings.scale_rewards)
    trained = [one.finished or not settings.mask_truncated_completions for one in samples]
    lengths = torch.tensor([len(one.ids) for one in samples]) * torch.tensor(trained)
    weights = row_weights(lengths, settings.loss_type, settings.max_completion_length) * (lengths > 0)
    for sample, value, weight in zip(samples, centred.tolist(), weights.tolist(), strict=True):
        sample.centred_reward = sample.advantage = value
        sample.weight = weight


@dataclass
class Update:
    policy: LanguageModel
    reference: LanguageModel | None
    objective: Objective
    temperature: float
    plan: Plan

    def backward(self, groups: list[SampledGroup], first_use: bool) -> Totals:
        """Adds the gradient. A rollout's first use also fills in its log-probs and its advantages."""
        totals = []
        for batches in micro_batches(self.policy, groups, self.plan):
            if first_use and self.reference:
                self._score_reference(self.reference, batches)
            # The training pass supplies the KL, unless a group's mean is needed before all of it is scored.
            beforehand = first_use and len(batches) > 1 and self.objective.penalises_rewards
            if beforehand:
                self._note_split_group(batches)
            totals += [self._backward(batch, first_use and not beforehand) for batch in batches]
        return Totals(sum(loss.item() for loss, _ in totals), sum(int(clipped) for _, clipped in totals))

    def _backward(self, batch: list[SampledGroup], noting: bool) -> tuple[Tensor, Tensor]:
        samples, device = samples_of(batch), self.policy.device
        self.policy.route.checkpointing = tokens_in(self.policy, batch) > self.plan.checkpoint_above
        logps, entropy = self._score(self.policy, batch)
        if noting:
            self._note(samples, logps.detach(), entropy, len(batch[0].samples))
        old_logps, ref_logps, mask = (part.to(device) for part in _noted(samples))
        advantages, weights = torch.tensor([(one.advantage, one.weight) for one in samples], device=device).T
        loss, clipped = self.objective.loss(
            _rows(logps, samples), old_logps, ref_logps, advantages, mask, weights
        )
        loss.backward()
        return loss.detach(), clipped

    def _score(self, model: LanguageModel, batch: list[SampledGroup]) -> tuple[Tensor, Tensor]:
        return model.score(token_ids(batch), self.temperature, self.plan.head_tile)

    @torch.no_grad()
    def _score_reference(self, reference: LanguageModel, batches: list[list[SampledGroup]]) -> None:
        for batch in batches:
            samples, logps = samples_of(batch), self._score(reference, batch)[0].cpu()
            for sample, own in zip(samples, logps.split(_lengths(samples)), strict=True):
                sample.ref_logps = own.tolist()

    @torch.no_grad()
    def _note_split_group(self, parts: list[list[SampledGroup]]) -> None:
        samples = [sample for part in parts for sample in samples_of(part)]
        logps, entropy = zip(*(self._score(self.policy, part) for part in parts), strict=True)
        self._note(samples, torch.cat(logps), torch.cat(entropy), len(samples))

    def _note(self, samples: list[Sample], logps: Tensor, entropy: Tensor, group_size: int) -> None:
        """Keeps the policy's scores, and takes the KL from the advantages if it goes there."""
        pieces = torch.stack([logps, entropy]).cpu().split(_lengths(samples), 1)
        for sample, (own_logps, own_entropy) in zip(samples, pieces, strict=True):
            sample.logps, sample.entropy = own_logps.tolist(), own_entropy.sum().item()
        if self.objective.penalises_rewards:
            centred = torch.tensor([one.centred_reward for one in samples], dtype=torch.float64)
            counted = torch.tensor([one.reward is not None and one.weight > 0 for one in samples])
            advantages = self.objective.advantages(centred, *_noted(samples), counted, group_size)
            for sample, advantage in zip(samples, advantages.tolist(), strict=True):
                sample.advantage = advantage


def _noted(samples: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    """`(B, T)`: the policy's log-probs at first use, the reference's (or those again), and the mask."""
    logps = _rows(torch.tensor([logp for one in samples for logp in one.logps]), samples)
    ref_logps = _rows(torch.tensor([logp for one in samples for logp in one.ref_logps or one.logps]), samples)
    trained = torch.tensor([len(one.ids) if one.weight else 0 for one in samples])
    return logps, ref_logps, torch.arange(logps.shape[1]) < trained[:, None]


def _rows(values: Tensor, samples: list[Sample]) -> Tensor:
    return pad_sequence(list(values.split(_lengths(samples))), batch_first=True)


def _lengths(samples: list[Sample]) -> list[int]:
    return [len(sample.ids) for sample in samples]
