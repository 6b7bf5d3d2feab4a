"""Plays a group of episodes for each prompt. While some wait for a tool, the others go on decoding."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tetherlm.chat.format import ChatPrompt
from tetherlm.chat.template import Messages
from tetherlm.episodes.calling import in_background
from tetherlm.episodes.checking import PromptLimits
from tetherlm.episodes.conversation import Conversation, Rules
from tetherlm.episodes.environment import EnvironmentSession, Response
from tetherlm.episodes.groups import PlayedEpisode
from tetherlm.episodes.prompt_builder import PromptBuilder
from tetherlm.errors import InputError
from tetherlm.memory.planner import Planner
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.tree import Ids
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rollout.engine import Engine, Engines
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

log = logging.getLogger(__name__)


class Round(NamedTuple):
    """One rollout. An episode's random numbers follow from `stream`, its row and its place in the group."""

    stream: tuple[int | str, ...]
    group_size: int
    sampling: SamplingParams


class Played(NamedTuple):
    """An entry an episode, group after group. `prompts` hold what an environment added to them."""

    episodes: Sequence[PlayedEpisode]
    prompts: Sequence[str | Messages]
    environments: Sequence[object] | None = None
    # For which no episode could run, since all were waiting for a response.
    waiting_seconds: float = 0.0


@dataclass(frozen=True)
class EpisodeRunner:
    engines: Engines
    planner: Planner
    prompt_builder: PromptBuilder
    rules: Rules
    limits: PromptLimits

    @contextmanager
    def playing(self, prompts: Sequence[Prompt], round: Round) -> Iterator[Played]:
        """The episodes' environments stay open until this ends, so that rewards can read them."""
        with ExitStack() as stack:
            yield self.planner.within("rollout", lambda _: self._play(prompts, round, stack))

    def _play(self, prompts: Sequence[Prompt], round: Round, stack: ExitStack) -> Played:
        stack.close()  # An attempt that ran out of memory has used its environments.
        sessions, asks, keys = [], [], []
        for prompt in prompts:
            ask, seed = self.prompt_builder.ask(prompt), sample_key("environment", *round.stream, prompt.row)
            for place in range(round.group_size):
                sessions.append(
                    stack.enter_context(
                        closing(EnvironmentSession(self.prompt_builder.tool_set, prompt, seed))
                    )
                )
                asks.append(ask._replace(prompt=sessions[-1].opening()))
                keys.append(sample_key(*round.stream, prompt.row, place))
        encoded = self._encode(asks)
        engine = self._engine(encoded, round)
        lives = map(engine.start, encoded, keys)
        conversations = list(
            map(partial(Conversation, self.rules), asks, sessions, lives, map(self._system_of, asks))
        )
        waited = _take_turns(engine, conversations)
        environments = (
            [one.environment for one in sessions] if self.prompt_builder.tool_set.factories else None
        )
        return Played(
            [one.played() for one in conversations], [ask.prompt for ask in asks], environments, waited
        )

    def _system_of(self, ask: ChatPrompt) -> Messages:
        messages = self.prompt_builder.encoder.as_messages(ask) if self.rules.turns else None
        return [first for first in (messages or [])[:1] if first["role"] == "system"]

    def _encode(self, asks: list[ChatPrompt]) -> list[Ids]:
        """A prompt that its group shares is encoded once."""
        firsts = [index for index, ask in enumerate(asks) if not index or ask != asks[index - 1]]
        distinct = dict(
            zip(firsts, self.prompt_builder.encoder.encode([asks[index] for index in firsts]), strict=True)
        )
        encoded: list[Ids] = []
        for index, ask in enumerate(asks):
            if index in distinct and (problem := self.limits.problem(distinct[index])):
                raise InputError(
                    f"{ask.location}: with what the environment added, {problem} Such a prompt cannot be "
                    "skipped, so make reset() return less."
                )
            encoded.append(tuple(distinct[index]) if index in distinct else encoded[-1])
        return encoded

    def _engine(self, prompts: list[Ids], round: Round) -> Engine:
        planner, counts, longest = self.planner, Counter(prompts).values(), max(map(len, prompts))
        planner.cover(longest)
        group_size = min(round.group_size, max(counts))
        slots, rooms = planner.slots_and_rooms(sum(-(-count // group_size) for count in counts), group_size)
        # With graphs the cache is kept for later steps, so it has room for any prompt.
        room = planner.workload.prompt_length if self.engines.model.route.graphs else longest
        return self.engines.new(
            round.sampling,
            Capacity(
                slots, rooms, min(group_size, slots), room, planner.forward_tokens, planner.plan.packs_weights
            ),
        )


def _take_turns(engine: Engine, conversations: list[Conversation]) -> float:
    """Until every episode has ended. Returns the seconds that were spent only waiting."""
    by_episode = {conversation.live: conversation for conversation in conversations}
    pending: dict[Future[Response], Conversation] = {}
    waited = 0.0
    while (stopped := engine.advance()) is not None or pending:
        if stopped is None:
            started = time.perf_counter()
            wait(pending, return_when=FIRST_COMPLETED)
            waited += time.perf_counter() - started
        for conversation in map(by_episode.__getitem__, stopped or ()):
            if conversation.take_turn():
                pending[in_background(partial(conversation.session.respond, conversation.messages[-1]))] = (
                    conversation
                )
            else:
                engine.finish(conversation.live)
        for future in [future for future in pending if future.done()]:
            conversation = pending.pop(future)
            if tokens := conversation.take_response(future.result()):
                engine.extend(conversation.live, tokens)
            if conversation.live.stop:
                engine.finish(conversation.live)
    return waited
