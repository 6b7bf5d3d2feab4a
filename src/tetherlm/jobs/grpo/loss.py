"""GRPO's loss for a rollout, as the learner takes it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tetherlm.jobs.grpo.batch import Rollout, Scored
from tetherlm.models.forward.language_model import LanguageModel, TokenScores
from tetherlm.ops.loss import Objective
from tetherlm.trainer.micro_batches import MicroBatch
from tetherlm.training.learner import Passes


class LossReport(NamedTuple):
    """Of one process. `scored` goes by an episode's index in the rollout."""

    scored: dict[int, Scored]
    clipped_tokens: int


class GrpoLoss:
    """A rollout's first update also finds its log-probs and advantages. Later ones reuse them."""

    def __init__(
        self,
        rollout: Rollout,
        objective: Objective,
        policy: LanguageModel,
        reference: LanguageModel | None,
        temperature: float,
    ) -> None:
        self._rollout, self._objective, self._policy, self._reference = rollout, objective, policy, reference
        self.temperature = temperature
        self._ref_logps: dict[int, list[float]] = {}
        self._scored: dict[int, Scored] = {}
        self._clipped: list[Tensor] = []

    def begin(self, passes: Passes) -> None:
        self._scored, self._clipped = dict(enumerate(self._rollout.scored)), []
        if self._rollout.scored:
            return
        # The same micro-batches as the policy's, so that equal weights give a KL of exactly 0.
        for batch, scores in passes.scores(self._reference, passes.batches) if self._reference else ():
            self._ref_logps.update(
                zip(batch.members, self._by_episode(batch.members, scores.logps), strict=True)
            )
        # The training pass supplies the KL, unless a group's mean is needed before all of it is scored.
        if self._objective.penalises_rewards:
            parts = list(
                passes.scores(self._policy, [one for one in passes.batches if not one.has_whole_groups])
            )
            if parts:
                members = [index for batch, _ in parts for index in batch.members]
                self._note(
                    members, TokenScores(*map(torch.cat, zip(*(scores for _, scores in parts), strict=True)))
                )

    def has_gradient(self, index: int) -> bool:
        return self._objective.beta > 0 or all(self._rollout.weightings[index])

    def __call__(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        members, device = batch.members, scores.logps.device
        if members[0] not in self._scored:
            self._note(members, scores)
        old_logps, ref_logps, mask = (part.to(device) for part in self._padded(members))
        factors = [
            (self._scored[index].advantage, self._rollout.weightings[index].weight) for index in members
        ]
        advantages, weights = torch.tensor(factors, device=device).T
        logps = pad_sequence(list(scores.logps.split(self._counts(members))), batch_first=True)
        loss, clipped = self._objective.loss(logps, old_logps, ref_logps, advantages, mask, weights)
        self._clipped.append(clipped)
        return loss

    def report(self) -> LossReport:
        return LossReport({} if self._rollout.scored else self._scored, sum(map(int, self._clipped)))

    def _note(self, members: list[int], scores: TokenScores) -> None:
        """Keeps the policy's scores, and takes the KL from the advantages if it goes there."""
        rollout = self._rollout
        for index, logps, entropies in zip(
            members, *(self._by_episode(members, one) for one in scores), strict=True
        ):
            centred = rollout.weightings[index].centred_reward
            self._scored[index] = Scored(logps, self._ref_logps.get(index, []), sum(entropies), centred)
        if self._objective.penalises_rewards:
            members = sorted(members)  # Whole groups, each in one piece.
            centred_rewards = torch.tensor(
                [self._scored[index].advantage for index in members], dtype=torch.float64
            )
            counted = [
                rollout.rewards[one].total is not None and rollout.weightings[one].weight > 0
                for one in members
            ]
            advantages = self._objective.advantages(
                centred_rewards, *self._padded(members), torch.tensor(counted), len(rollout.members[0])
            )
            for index, advantage in zip(members, advantages.tolist(), strict=True):
                self._scored[index] = self._scored[index]._replace(advantage=advantage)

    def _padded(self, members: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """`(B, T)`: the policy's log-probs at first use, the reference's (or those again), and the mask."""
        scored, counts = [self._scored[index] for index in members], self._counts(members)
        logps = pad_sequence([torch.tensor(one.logps) for one in scored], batch_first=True)
        ref_logps = pad_sequence(
            [torch.tensor(one.ref_logps or one.logps) for one in scored], batch_first=True
        )
        trained = [
            count * bool(self._rollout.weightings[one].weight)
            for one, count in zip(members, counts, strict=True)
        ]
        return logps, ref_logps, torch.arange(max(counts)) < torch.tensor(trained)[:, None]

    def _by_episode(self, members: list[int], values: Tensor) -> list[list[float]]:
        return [own.tolist() for own in values.detach().cpu().split(self._counts(members))]

    def _counts(self, members: list[int]) -> list[int]:
        return [self._rollout.episodes[index].sampled_count for index in members]
