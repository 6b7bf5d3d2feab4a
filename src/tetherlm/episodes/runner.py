"""Samples and rewards a group for each prompt. While some episodes wait, the others decode."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from tetherlm.chat.messages import ChatPrompt
from tetherlm.distributed.world import World
from tetherlm.episodes.agent_driver import AgentDriver, AgentEndpoint
from tetherlm.episodes.drivers import (
    ConversationDriver,
    EpisodeDriver,
    EpisodeStart,
    FinishedEpisode,
    SkippedGroupError,
)
from tetherlm.episodes.rollout_loop import RolloutLoop, Steps, Wait
from tetherlm.episodes.seeding import Seeding
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import Group
from tetherlm.ops.sampling import sample_key
from tetherlm.progress import note_activity
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import in_background
from tetherlm.rewards.reward import RewardBatch
from tetherlm.rewards.reward_set import RewardScores
from tetherlm.rewards.tags import SpecialTokens
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.trainer.policy import Policy

log = logging.getLogger(__name__)

# Outside training, a process samples and rewards this many completions at a time.
_COMPLETIONS_AT_ONCE = 256

# Each trajectory, with its prompt's row.
Batch = Sequence[tuple[Prompt, FinishedEpisode]]
Combine = Callable[[list[float]], float]


class RolloutOptions(NamedTuple):
    """An episode's random numbers follow from `seed`, its row and its place in the group."""

    seed: tuple[int | str, ...]
    num_generations: int
    params: SamplingParams
    # For rewards that read `trainer_state`.
    global_step: int = 0
    max_steps: int = 0


@dataclass
class RolloutResult:
    """`logged` is what the rewards gave to `log_metric`.

    `seconds` has the time of each phase, and `waited` the time in which the model was idle, by cause.
    """

    groups: list[Group] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    waited: dict[str, float] = field(default_factory=dict)

    @classmethod
    def join(cls, parts: Sequence["RolloutResult"], times: Combine) -> "RolloutResult":
        """`times` is `max` for parts that ran side by side, and `sum` for those that ran in turn."""
        return cls(
            [group for part in parts for group in part.groups],
            _by_name([part.logged for part in parts], fmean),
            _by_name([part.seconds for part in parts], times),
            _by_name([part.waited for part in parts], times),
        )


class EpisodeRunner:
    """It works in one process, inside `World.gather`. Sampling must also be inside `Policy.sampling`."""

    def __init__(self, policy: Policy, task: Task) -> None:
        self.policy, self.task, self.seeding = policy, task, Seeding()
        # Rewards then read objects that no checkpoint can hold, and that must be closed.
        self.keeps_objects = bool(task.tools.factories or task.agent)
        self._endpoint = AgentEndpoint() if task.agent else None
        self._limit = task.options.max_concurrent_episodes
        self._loop: RolloutLoop | None = None
        self._skipped_groups = 0
        self._last_encoded: tuple[ChatPrompt, list[int]] | None = None

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.close()

    def run(self, prompts: Sequence[Prompt], options: RolloutOptions) -> RolloutResult:
        """A group for each prompt that was not skipped. Rewards are called on this thread."""
        with ExitStack() as stack:
            result, batch = self.sample(prompts, options, stack)
            if batch:
                key = sample_key("rewards", *options.seed, prompts[0].row)
                call = partial(self.task.rewards, self._reward_batch(batch, options))
                take_scores(result, batch, partial(self.seeding.alone, key, call))
        return result

    def sample(
        self, prompts: Sequence[Prompt], options: RolloutOptions, stack: ExitStack
    ) -> tuple[RolloutResult, Batch]:
        """The groups, and the trajectories that still need rewards. `stack` closes environments."""
        started, drivers = time.perf_counter(), list[EpisodeDriver]()
        stack.callback(self._close, drivers)
        result, finished = self.policy.planner.within(
            "rollout", lambda _: self._run_episodes(prompts, options, drivers)
        )
        batch: list[tuple[Prompt, FinishedEpisode]] = []
        for prompt, group in zip(prompts, finished, strict=True):
            if group:
                result.groups.append(Group(prompt.row, group[0].prompt, [one.trajectory for one in group]))
                batch += [(prompt, one) for one in group if not (one.failed or self._rewards_each)]
        result.seconds["rollout_seconds"] = time.perf_counter() - started
        return result, batch

    def start_rewards(self, batch: Batch, options: RolloutOptions, key: int) -> Future[RewardScores]:
        """Built-in rewards are computed now, and users' own in the background."""
        rest = self.task.rewards.deferred(self._reward_batch(batch, options))
        if self.keeps_objects and not self._rewards_each:  # No episode is running, so it holds up nothing.
            return in_background(partial(self.seeding.alone, key, rest))
        # An environment that is asked twice for its reward may answer differently.
        return in_background(partial(self.seeding.call, "rewards", key, [rest], not self.keeps_objects))

    def cancel(self, sampling: Future[Any]) -> None:
        """Ends a `sample` on another thread, even if all of its episodes are waiting."""
        while not sampling.done():
            if self._loop:
                self._loop.interrupt()
            wait([sampling], 0.05)

    @property
    def _rewards_each(self) -> bool:
        return self.keeps_objects and self._limit is not None

    def _run_episodes(
        self, prompts: Sequence[Prompt], options: RolloutOptions, drivers: list[EpisodeDriver]
    ) -> tuple[RolloutResult, list[list[FinishedEpisode]]]:
        """Returns each prompt's trajectories, or none if it was skipped."""
        self._close(drivers)  # An attempt that ran out of memory has used its environments.
        size, total = options.num_generations, len(prompts) * options.num_generations
        at_once = min(total, self._limit or total)
        room = min(total, at_once + size)  # The open episodes may straddle one more group.
        if self.task.agent:
            loop = RolloutLoop(lambda _: self.policy.begin_open_rollout(at_once, size, options.params))
        else:
            loop = RolloutLoop(lambda first: self.policy.begin_rollout(first, size, options.params, room))
        self._loop = loop
        waiting = ((index, place) for index in range(len(prompts)) for place in range(size))
        finished: dict[tuple[int, int], FinishedEpisode] = {}
        skipped: set[int] = set()
        logs: list[dict[str, float]] = []

        def run_in_turn() -> Steps[None]:
            for index, place in waiting:
                if index in skipped:
                    continue
                prompt = prompts[index]
                key = sample_key(*options.seed, prompt.row, place)
                start = EpisodeStart(prompt, key, sample_key("environment", *options.seed, prompt.row))
                drivers.append(driver := self._driver(loop, start, options.params))
                try:
                    finished[index, place] = one = yield from driver.run()
                except SkippedGroupError as reason:
                    self._note_skipped(index, skipped, reason)
                else:
                    one.trajectory.rewards = dict.fromkeys(self.task.rewards.names)
                    if self._rewards_each and not one.failed:
                        scoring = self.start_rewards([(prompt, one)], options, sample_key("rewards", key))
                        logs.append(_fill_in([(prompt, one)], (yield Wait(scoring, "rewards"))))
                if self._rewards_each:
                    yield Wait(in_background(partial(self.seeding.unseeded, driver.close)), "resets")

        for _ in range(at_once):
            loop.spawn(run_in_turn())
        loop.run()
        groups = [
            [] if index in skipped else [finished[index, place] for place in range(size)]
            for index in range(len(prompts))
        ]
        return RolloutResult(logged=_by_name(logs, fmean), waited=dict(loop.waited)), groups

    def _driver(self, loop: RolloutLoop, start: EpisodeStart, params: SamplingParams) -> EpisodeDriver:
        if self._endpoint:
            return AgentDriver(self.task, loop, start, params, self._endpoint)
        return ConversationDriver(self.task, loop, start, self.seeding, self._encode)

    def _encode(self, prompt: ChatPrompt) -> list[int]:
        """A prompt that its group shares is encoded once."""
        if self._last_encoded is None or self._last_encoded[0] != prompt:
            self._last_encoded = prompt, self.task.chat.encode([prompt])[0]
        return self._last_encoded[1]

    def _close(self, drivers: list[EpisodeDriver]) -> None:
        if self.keeps_objects:
            wait([in_background(driver.close) for driver in drivers])
            drivers.clear()
        while drivers:
            drivers.pop().close()

    def _note_skipped(self, index: int, skipped: set[int], reason: SkippedGroupError) -> None:
        if index not in skipped:
            skipped.add(index)
            self._skipped_groups += 1
            # The 1st, 2nd, 4th, 8th...: a flaky server stays visible without flooding the terminal.
            if self._skipped_groups.bit_count() == 1:
                log.warning("%s The prompt was skipped (%d so far).", reason, self._skipped_groups)

    def _reward_batch(self, batch: Batch, options: RolloutOptions) -> RewardBatch:
        rows, finished = [row for row, _ in batch], [one for _, one in batch]
        trajectories = [one.trajectory for one in finished]
        ids = [one.completion_ids for one in trajectories]
        return RewardBatch(
            prompts=[one.prompt for one in finished],
            completions=[one.text for one in trajectories],
            completion_ids=ids,
            finished=[one.finished for one in trajectories],
            columns=[row.columns for row in rows],
            locations=[row.location for row in rows],
            step=options.global_step,
            max_steps=options.max_steps,
            completions_with_tags=[one.text_with_tags for one in trajectories],
            special_tokens=SpecialTokens.of(self.policy.tokenizer, ids),
            messages=[one.transcript.messages for one in trajectories if one.transcript] or None,
            environments=[one.environment for one in finished] if self.task.tools.factories else None,
            agent_results=[one.agent_result for one in finished] if self.task.agent else None,
        )


def take_scores(result: RolloutResult, batch: Batch, score: Callable[[], RewardScores]) -> None:
    """Waits for the batch's scores, and notes them and the time that they took."""
    started = time.perf_counter()
    note_activity("waiting for rewards")
    result.logged = _fill_in(batch, score())
    result.seconds["reward_seconds"] = seconds = time.perf_counter() - started
    result.waited["rewards"] = result.waited.get("rewards", 0.0) + seconds


def prompts_per_rollout(num_generations: int, world: World) -> int:
    """Over all processes, for work that goes through a whole set."""
    return max(1, _COMPLETIONS_AT_ONCE // num_generations) * world.size


def in_rollouts(prompts: Iterable[Prompt], num_generations: int, world: World) -> Iterator[list[Prompt]]:
    remaining = iter(prompts)
    while some := list(islice(remaining, prompts_per_rollout(num_generations, world))):
        yield some


def _fill_in(batch: Batch, scores: RewardScores) -> dict[str, float]:
    """Gives the trajectories their rewards, and returns what was given to `log_metric`."""
    for index, (_, finished) in enumerate(batch):
        finished.trajectory.reward = scores.total[index]
        finished.trajectory.rewards = {name: values[index] for name, values in scores.by_function.items()}
        finished.trajectory.extras = {name: values[index] for name, values in scores.extras.items()}
    return scores.metrics


def _by_name(parts: list[dict[str, float]], combine: Combine) -> dict[str, float]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: combine([part[name] for part in parts if name in part]) for name in names}
