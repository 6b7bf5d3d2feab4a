"""`max_staleness`: rollouts that were sampled ahead, and wait for the step that trains on them.

The job's state holds their tokens, so a resumed run trains on the same ones. Their rewards are computed in
the background, and again after a resume. Rewards that read an environment cannot be computed again, so they
are stored too, and must be in by the end of the step that sampled them.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from tetherlm.episodes.drivers import FinishedEpisode
from tetherlm.episodes.runner import Batch, EpisodeRunner, RolloutOptions, RolloutResult, take_scores
from tetherlm.episodes.trajectory import Group
from tetherlm.ops.sampling import sample_key
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import in_background
from tetherlm.rewards.reward_set import RewardScores
from tetherlm.training.job import Row


class _Share(NamedTuple):
    """This process's part of a rollout, and the rewards that are under way for it."""

    result: RolloutResult
    batch: Batch
    scoring: Future[RewardScores] | None

    def rewarded(self) -> RolloutResult:
        if self.scoring:
            take_scores(self.result, self.batch, self.scoring.result)
        return self.result


@dataclass
class RolloutQueue:
    """Every process calls `advance` and then `settle`, between two changes of the weights.

    Nothing reads the newest rollout between the two, so a remote sampler may work on it until `settle`.
    """

    runner: EpisodeRunner
    lag: int
    # A rollout's prompts over all processes, and its options, by its number.
    prompts_of: Callable[[int], list[Prompt]]
    options_of: Callable[[int], RolloutOptions]
    has_server: bool

    def __post_init__(self) -> None:
        self._world = self.runner.policy.world
        self._shares: dict[int, _Share] = {}

    def advance(self, number: int, stored: list[Row], stack: ExitStack) -> RolloutResult:
        """Samples `lag` rollouts ahead, and returns rollout `number`. `stack` closes environments."""
        self._stored, self._times, self._newest = list(stored), list[RolloutResult](), number + self.lag
        for later, rollout in enumerate(stored, number):
            if later not in self._shares:
                self._shares[later] = self._world.own(partial(self._restore, later, rollout))
        # The first steps' rollouts all come from the starting weights.
        for later in range(number + len(stored), self._newest):
            with ExitStack() as earlier:
                self._sample(later, earlier)
                self._store(later)
        self._sample(self._newest, stack)
        return RolloutResult.join(self._world.gather(self._shares.pop(number).rewarded), max)

    def settle(self) -> tuple[list[Row], RolloutResult, float | None]:
        """What the next step needs stored, the time spent on sampling ahead, and this step's sampler gap."""
        self._store(self._newest)
        trained, *ahead = self._stored
        return ahead, RolloutResult.join(self._times, sum), trained["sampler_gap"]

    def _sample(self, number: int, stack: ExitStack) -> None:
        """A server samples in the background, until `_store`."""
        prompts = self._world.own(lambda: self._world.share(self.prompts_of(number)))
        environments = stack.enter_context(ExitStack())

        def sample() -> _Share:
            sampled = self.runner.sample(prompts, self.options_of(number), environments)
            return self._start_rewards(number, *sampled)

        with self.runner.policy.sampling():
            if self.has_server:
                self._sampling = in_background(sample)
                stack.callback(self.runner.cancel, self._sampling)
            else:
                self._shares[number] = self._world.own(sample)

    def _join_sampling(self) -> _Share:
        started, share = time.perf_counter(), self._sampling.result()
        # While the episodes waited, the model was updating, except at the end.
        idle = time.perf_counter() - started
        share.result.waited = {cause: min(seconds, idle) for cause, seconds in share.result.waited.items()}
        return share

    def _start_rewards(self, number: int, result: RolloutResult, batch: Batch) -> _Share:
        options = self.options_of(number)
        # The last rollouts are trained on only if the run is made longer, so their rewards can wait for that.
        if not batch or (number >= options.max_steps and not self.runner.keeps_objects):
            return _Share(result, batch, None)
        key = sample_key("rewards", *options.seed, batch[0][0].row)
        return _Share(result, batch, self.runner.start_rewards(batch, options, key))

    def _store(self, number: int) -> None:
        if self.has_server:
            self._shares[number] = self._world.own(self._join_sampling)
        share = self._shares[number]
        if self.runner.keeps_objects:
            share = self._shares[number] = _Share(self._world.own(share.rewarded), [], None)
        gap = self._sampler_gap(share.result.groups[:1], self.options_of(number).params.temperature)
        shares = self._world.gather(lambda: (share.result, gap))
        whole = RolloutResult.join([result for result, _ in shares], max)
        largest = max((gap for _, gap in shares if gap is not None), default=None)
        self._stored.append(
            {"groups": list(map(Group.to_dict, whole.groups)), "logged": whole.logged, "sampler_gap": largest}
        )
        # This step is charged with the time so far, and not the step that trains on it.
        self._times.append(RolloutResult(seconds=whole.seconds, waited=whole.waited))
        share.result.seconds, share.result.waited = {}, {}

    def _restore(self, number: int, stored: Row) -> _Share:
        result = RolloutResult(
            list(map(Group.from_dict, self._world.share(stored["groups"]))), stored["logged"]
        )
        if self.runner.keeps_objects:
            return _Share(result, [], None)
        prompts = {prompt.row: prompt for prompt in self.prompts_of(number)}
        batch = [
            (prompts[group.row], FinishedEpisode(group.prompt, trajectory))
            for group in result.groups
            for trajectory in group.trajectories
        ]
        return self._start_rewards(number, result, batch)

    def _sampler_gap(self, groups: list[Group], temperature: float) -> float | None:
        """It must be measured now: later the trainer has other weights than the sampler had."""
        scored = self.runner.policy.logprobs([group.episodes for group in groups], temperature=temperature)
        if not groups:
            return None
        samplers = [value for one in groups[0].trajectories for value in one.sampler_logprobs]
        return (torch.cat(scored[0]).cpu() - torch.tensor(samplers)).abs().mean().item()
