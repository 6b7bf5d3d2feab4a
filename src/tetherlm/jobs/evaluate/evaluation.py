"""Held-out reward, sampled and greedy. It has its own random numbers, so it changes no training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from tetherlm.distributed.world import World
from tetherlm.episodes.groups import Group
from tetherlm.episodes.player import Player, Round
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.jobs.evaluate.statistics import Statistics
from tetherlm.memory.plan import Plan
from tetherlm.models.episode import Episode
from tetherlm.models.language_model import Features, LanguageModel
from tetherlm.ops.head import exact_kl
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.rewards.judge import Judge
from tetherlm.training.job import Row
from tetherlm.training.micro_batches import micro_batches

# A process samples and rewards this many completions at a time.
ROWS = 256


@dataclass(frozen=True)
class Evaluation:
    prompts: PromptSet
    player: Player
    judge: Judge
    reference: LanguageModel | None
    world: World
    progress: Progress

    def run(self, round: Round, state: TrainerState) -> Row:
        sampled, greedy, kl = Statistics(), Statistics(), 0.0
        greedily = Round(round.stream, 1, replace(round.sampling, temperature=0.0))
        for statistics, how in ((sampled, round), (greedy, greedily)):
            for prompts in self._chunks(how.group_size):
                self.progress("Evaluating", sampled.prompts + greedy.prompts, 2 * len(self.prompts))
                for groups, own_kl in self.world.gather(
                    partial(self._play, self.world.share(prompts), how, state)
                ):
                    statistics.add(groups)
                    kl += own_kl
        return {
            "prompts": len(self.prompts),
            "prompts_fingerprint": self.prompts.fingerprint,
            "num_generations": round.group_size,
            "sampled": sampled.summary(),
            "greedy": greedy.summary(),
            "pass_at_k": sampled.pass_at_k(),
            "kl": kl / (len(self.prompts) * round.group_size) if self.reference else None,
            "examples": sampled.examples,
        }

    def _chunks(self, group_size: int) -> Iterator[list[Prompt]]:
        prompts = iter(self.prompts)
        while chunk := list(islice(prompts, max(1, ROWS // group_size) * self.world.size)):
            yield chunk

    def _play(self, prompts: list[Prompt], round: Round, state: TrainerState) -> tuple[list[Group], float]:
        if not prompts:
            return [], 0.0
        with self.player.playing(prompts, round) as played:
            groups, _ = reward_groups(self.judge, self.player.rules.tokenizing, prompts, played, round, state)
        temperature = round.sampling.temperature
        if not (self.reference and temperature):
            return groups, 0.0
        episodes = [one.episode for one in played.episodes]
        return groups, self.player.planner.within("update", partial(self._kl, episodes, temperature))

    @torch.no_grad()
    def _kl(self, episodes: list[Episode], temperature: float, plan: Plan) -> float:
        """The sum, over every sampled position, of the exact KL between the two next-token distributions."""
        policy, reference, total = self.player.engines.model, self.reference, 0.0
        assert reference
        rows = max(1, plan.head_tile // policy.config.vocab_size)
        for batch in micro_batches(policy, episodes, [[index] for index in range(len(episodes))], plan):
            members = [episodes[index] for index in batch.members]
            ours, theirs = policy.features(members), reference.features(members)
            # Episodes that share a context in both models need its KL only once.
            pairs, counts = torch.stack([ours.which, theirs.which]).unique(dim=1, return_counts=True)
            policy_logits = partial(_logits, policy, ours, pairs[0], temperature)
            ref_logits = partial(_logits, reference, theirs, pairs[1], temperature)
            total += (exact_kl(policy_logits, ref_logits, len(counts), rows) * counts).sum().item()
        return total


def _logits(
    model: LanguageModel, features: Features, rows: Tensor, temperature: float, span: slice
) -> Tensor:
    return model.logits(features.rows[rows[span]], temperature)
