"""Held-out reward, sampled and greedy. It has its own random numbers, so it changes no training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions, in_rollouts
from tetherlm.episodes.trajectory import Group
from tetherlm.jobs.evaluate.pass_at_k import PassAtK
from tetherlm.jobs.evaluate.statistics import Statistics
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.runs.output_file import Write
from tetherlm.training.job import Row


@dataclass(frozen=True)
class Evaluation:
    prompts: PromptSet
    runner: EpisodeRunner
    progress: Progress
    pass_reward: str | None = None
    with_greedy: bool = True

    def run(self, options: RolloutOptions, write: Write = lambda _: None) -> Row:
        """Every process calls this. `write` gets the sampled completions, in the prompts' order."""
        sampled, pass_at_k, kl, policy = Statistics(), PassAtK(self.pass_reward), 0.0, self.runner.policy
        one_pass = not (options.params.temperature and self.with_greedy)
        greedy, total = (sampled, len(self.prompts)) if one_pass else (Statistics(), 2 * len(self.prompts))
        self.progress("Evaluating")
        with policy.sampling():
            for groups, own_kl in self._shares(options, measures_kl=policy.reference is not None):
                sampled.add(groups)
                for group in groups:
                    pass_at_k.add(group.trajectories)
                write(row for group in groups for row in _rows(group))
                kl += own_kl
                self.progress("Evaluating", sampled.prompts, total)
            greedily = options._replace(num_generations=1, params=replace(options.params, temperature=0.0))
            for groups, _ in () if one_pass else self._shares(greedily, measures_kl=False):
                greedy.add(groups)
                self.progress("Evaluating", sampled.prompts + greedy.prompts, total)
        return {
            "prompts": sampled.prompts,
            "prompts_fingerprint": self.prompts.fingerprint,
            "num_generations": options.num_generations,
            "sampled": sampled.summary(),
            "greedy": greedy.summary(),
            "pass_at_k": pass_at_k.chances(),
            "kl": kl / (sampled.prompts * options.num_generations)
            if policy.reference and sampled.prompts
            else None,
            "examples": sampled.examples,
        }

    def _shares(self, options: RolloutOptions, measures_kl: bool) -> Iterator[tuple[list[Group], float]]:
        """Each process's groups of each rollout, and their summed KL."""

        def run(prompts: list[Prompt]) -> tuple[list[Group], float]:
            groups = self.runner.run(policy.world.share(prompts), options).groups
            episodes = [episode for group in groups for episode in group.episodes]
            return groups, policy.exact_kl(
                episodes, options.params.temperature or 1.0
            ) if measures_kl else 0.0

        policy = self.runner.policy
        for prompts in in_rollouts(self.prompts, options.num_generations, policy.world):
            yield from policy.world.gather(partial(run, prompts))


def _rows(group: Group) -> Iterator[Row]:
    for trajectory in group.trajectories:
        yield {
            "row": group.row,
            "prompt": group.prompt,
            "completion": trajectory.text,
            "finished": trajectory.finished,
            "reward": trajectory.reward,
            "rewards": trajectory.rewards,
            **({"messages": trajectory.transcript.messages} if trajectory.transcript else {}),
        }
