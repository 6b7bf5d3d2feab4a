"""Held-out reward, sampled and greedy. It has its own random numbers, so it changes no training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from tetherlm.distributed.world import World
from tetherlm.episodes.groups import Group
from tetherlm.episodes.rewarding import TrainerState, reward_groups
from tetherlm.episodes.runner import EpisodeRunner, Round
from tetherlm.jobs.evaluate.pass_at_k import PassAtK
from tetherlm.jobs.evaluate.statistics import Statistics
from tetherlm.jobs.output import Write
from tetherlm.memory.plan import Plan
from tetherlm.models.forward.language_model import Features, LanguageModel
from tetherlm.ops.episode import Episode
from tetherlm.ops.head import exact_kl
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.rewards.reward_set import RewardSet
from tetherlm.trainer.micro_batches import least_sharing, micro_batches
from tetherlm.training.job import Row

# A process samples and rewards this many completions at a time.
ROWS = 256


@dataclass(frozen=True)
class Evaluation:
    prompts: PromptSet
    player: EpisodeRunner
    judge: RewardSet
    reference: LanguageModel | None
    world: World
    progress: Progress
    pass_reward: str | None

    def run(self, round: Round, state: TrainerState, write: Write = lambda _: None) -> Row:
        """`write` gets the completions of `round`, in the prompts' order."""
        sampled, passes, kl = Statistics(), PassAtK(self.pass_reward), 0.0
        rounds = 2 if round.sampling.temperature else 1
        for groups, own_kl in self._played(round, state, measures_kl=True):
            sampled.add(groups)
            for group in groups:
                passes.add(group.rewards)
            write(row for group in groups for row in _rows(group))
            kl += own_kl
            self.progress("Evaluating", sampled.prompts, rounds * len(self.prompts))
        greedy = Statistics() if round.sampling.temperature else sampled
        greedily = Round(round.stream, 1, replace(round.sampling, temperature=0.0))
        for groups, _ in self._played(greedily, state, measures_kl=False) if greedy is not sampled else ():
            greedy.add(groups)
            self.progress("Evaluating", sampled.prompts + greedy.prompts, rounds * len(self.prompts))
        return {
            "prompts": len(self.prompts),
            "prompts_fingerprint": self.prompts.fingerprint,
            "num_generations": round.group_size,
            "sampled": sampled.summary(),
            "greedy": greedy.summary(),
            "pass_at_k": passes.chances(),
            "kl": kl / (len(self.prompts) * round.group_size) if self.reference else None,
            "examples": sampled.examples,
        }

    def _played(
        self, round: Round, state: TrainerState, measures_kl: bool
    ) -> Iterator[tuple[list[Group], float]]:
        prompts = iter(self.prompts)
        self.progress("Evaluating")
        while chunk := list(islice(prompts, max(1, ROWS // round.group_size) * self.world.size)):
            yield from self.world.gather(
                partial(self._play, self.world.share(chunk), round, state, measures_kl)
            )

    def _play(
        self, prompts: list[Prompt], round: Round, state: TrainerState, measures_kl: bool
    ) -> tuple[list[Group], float]:
        if not prompts:
            return [], 0.0
        with self.player.playing(prompts, round) as played:
            groups, _ = reward_groups(self.judge, self.player.rules.codec, prompts, played, round, state)
        temperature = round.sampling.temperature or 1.0
        if not (self.reference and measures_kl):
            return groups, 0.0
        episodes = [one.episode for one in played.episodes]
        return groups, self.player.planner.within("update", partial(self._kl, episodes, temperature))

    @torch.no_grad()
    def _kl(self, episodes: list[Episode], temperature: float, plan: Plan) -> float:
        """The sum, over every sampled position, of the exact KL between the two next-token distributions."""
        policy, reference, total = self.player.engines.model, self.reference, 0.0
        assert reference
        rows = max(1, plan.head_tile // policy.config.vocab_size)
        for batch in micro_batches(
            least_sharing(policy, reference), episodes, [[index] for index in range(len(episodes))], plan
        ):
            members = [episodes[index] for index in batch.members]
            ours, theirs = policy.features(members), reference.features(members)
            # Episodes that share a context in both models need its KL only once.
            pairs, counts = torch.stack([ours.which, theirs.which]).unique(dim=1, return_counts=True)
            policy_logits = partial(_logits, policy, ours, pairs[0], temperature)
            ref_logits = partial(_logits, reference, theirs, pairs[1], temperature)
            total += (exact_kl(policy_logits, ref_logits, len(counts), rows) * counts).sum().item()
        return total


def _rows(group: Group) -> Iterator[Row]:
    for played, reward in zip(group.played, group.rewards, strict=True):
        turns = {"messages": played.exchange.messages} if played.exchange else {}
        yield {
            "row": group.row,
            "prompt": group.prompt,
            "completion": played.text,
            "finished": played.finished,
            "reward": reward.total,
            "rewards": dict(reward.by_function),
            **turns,
        }


def _logits(
    model: LanguageModel, features: Features, rows: Tensor, temperature: float, span: slice
) -> Tensor:
    return model.logits(features.rows[rows[span]], temperature)
