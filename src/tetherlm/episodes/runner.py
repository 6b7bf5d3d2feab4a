"""Samples and rewards a group for each prompt. While some episodes wait for a tool, the others decode."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tetherlm.chat.messages import ChatPrompt
from tetherlm.distributed.world import World
from tetherlm.episodes.conversation import Conversation
from tetherlm.episodes.environment import EnvironmentSession, Response
from tetherlm.episodes.seeding import seeded
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import Group, Trajectory
from tetherlm.errors import InputError
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.tree import Ids
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.calling import in_background
from tetherlm.rewards.reward import RewardBatch
from tetherlm.rewards.tags import SpecialTokens
from tetherlm.rollout.sampler import Rollout
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.trainer.policy import Policy

# Outside training, a process samples and rewards this many completions at a time.
_COMPLETIONS_AT_ONCE = 256


class RolloutOptions(NamedTuple):
    """An episode's random numbers follow from `seed`, its row and its place in the group."""

    seed: tuple[int | str, ...]
    num_generations: int
    params: SamplingParams
    # For rewards that read `trainer_state`.
    global_step: int = 0
    max_steps: int = 0


class RolloutResult(NamedTuple):
    """`logged` is what the rewards gave to `log_metric`, and `metrics` has the time of each phase."""

    groups: list[Group]
    logged: dict[str, float]
    metrics: dict[str, Any]


@dataclass(frozen=True)
class EpisodeRunner:
    """It works in one process, inside `World.gather` and `Policy.sampling`."""

    policy: Policy
    task: Task

    def run(self, prompts: Sequence[Prompt], options: RolloutOptions) -> RolloutResult:
        if not prompts:
            return RolloutResult([], {}, {})
        started, size = time.perf_counter(), options.num_generations
        # Environments stay open until the rewards have read them.
        with ExitStack() as environments:
            conversations, waited = self.policy.planner.within(
                "rollout", lambda _: self._sample(prompts, options, environments)
            )
            trajectories, sampled = [one.trajectory() for one in conversations], time.perf_counter()
            logged = self._reward(trajectories, conversations, prompts, options)
        groups = [
            Group(prompt.row, conversations[start].prompt.prompt, trajectories[start : start + size])
            for prompt, start in zip(prompts, range(0, len(trajectories), size), strict=True)
        ]
        seconds = {"rollout_seconds": sampled - started, "reward_seconds": time.perf_counter() - sampled}
        return RolloutResult(
            groups, logged, seconds | ({"waiting_seconds": waited} if self.task.rules.is_multi_turn else {})
        )

    def _sample(
        self, prompts: Sequence[Prompt], options: RolloutOptions, environments: ExitStack
    ) -> tuple[list[Conversation], float]:
        """The finished conversations, group after group, and the seconds that were spent only waiting."""
        environments.close()  # An attempt that ran out of memory has used its environments.
        task, sessions, chat_prompts, keys = self.task, [], [], []
        for prompt in prompts:
            shown = task.chat.prompt_of(prompt, task.tools.schemas_for(prompt))
            seed = sample_key("environment", *options.seed, prompt.row)
            for place in range(options.num_generations):
                sessions.append(
                    environments.enter_context(closing(EnvironmentSession(task.tools, prompt, seed)))
                )
                chat_prompts.append(shown._replace(prompt=sessions[-1].opening()))
                keys.append(sample_key(*options.seed, prompt.row, place))
        encoded = self._encode(chat_prompts)
        rollout = self.policy.begin_rollout(encoded, options.num_generations, options.params)
        conversations = [
            Conversation(task.rules, shown, session, rollout.submit(ids, key))
            for shown, session, ids, key in zip(chat_prompts, sessions, encoded, keys, strict=True)
        ]
        return conversations, _take_turns(rollout, conversations)

    def _encode(self, prompts: list[ChatPrompt]) -> list[Ids]:
        """A prompt that its group shares is encoded once."""
        firsts = [index for index, prompt in enumerate(prompts) if not index or prompt != prompts[index - 1]]
        distinct = dict(zip(firsts, self.task.chat.encode([prompts[index] for index in firsts]), strict=True))
        encoded: list[Ids] = []
        for index, prompt in enumerate(prompts):
            if index in distinct and (problem := self.task.limits.problem(distinct[index])):
                raise InputError(
                    f"{prompt.location}: with what the environment added, {problem} Such a prompt cannot be "
                    "skipped, so make reset() return less."
                )
            encoded.append(tuple(distinct[index]) if index in distinct else encoded[-1])
        return encoded

    def _reward(
        self,
        trajectories: list[Trajectory],
        conversations: list[Conversation],
        prompts: Sequence[Prompt],
        options: RolloutOptions,
    ) -> dict[str, float]:
        """Fills in the trajectories' rewards, and returns what was given to `log_metric`."""
        rows = [prompt for prompt in prompts for _ in range(options.num_generations)]
        ids = [one.completion_ids for one in trajectories]
        batch = RewardBatch(
            prompts=[one.prompt.prompt for one in conversations],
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
            environments=[one.session.environment for one in conversations]
            if self.task.tools.factories
            else None,
        )
        with seeded(sample_key("rewards", *options.seed, prompts[0].row)):
            scores = self.task.rewards(batch)
        for index, trajectory in enumerate(trajectories):
            trajectory.reward = scores.total[index]
            trajectory.rewards = {name: values[index] for name, values in scores.by_function.items()}
            trajectory.extras = {name: values[index] for name, values in scores.extras.items()}
        return scores.metrics


def prompts_per_rollout(num_generations: int, world: World) -> int:
    """Over all processes, for work that goes through a whole set."""
    return max(1, _COMPLETIONS_AT_ONCE // num_generations) * world.size


def in_rollouts(prompts: Iterable[Prompt], num_generations: int, world: World) -> Iterator[list[Prompt]]:
    remaining = iter(prompts)
    while some := list(islice(remaining, prompts_per_rollout(num_generations, world))):
        yield some


def _take_turns(rollout: Rollout, conversations: list[Conversation]) -> float:
    """Until every episode has ended. Returns the seconds that were spent only waiting."""
    by_generation = {conversation.generation: conversation for conversation in conversations}
    pending: dict[Future[Response], Conversation] = {}
    waited = 0.0
    while (stopped := rollout.collect()) is not None or pending:
        if stopped is None:
            started = time.perf_counter()
            wait(pending, return_when=FIRST_COMPLETED)
            waited += time.perf_counter() - started
        for generation in stopped or ():
            conversation = by_generation[generation]
            if conversation.take_turn():
                response = in_background(partial(conversation.session.respond, conversation.messages[-1]))
                pending[response] = conversation
            else:
                rollout.finish(generation)
        for response in [future for future in pending if future.done()]:
            conversation = pending.pop(response)
            if tokens := conversation.take_response(response.result()):
                rollout.extend(conversation.generation, tokens)
            if conversation.generation.stop:
                rollout.finish(conversation.generation)
    return waited
