"""What the endpoint does with a key's requests: serve each alone, or record them as an agent's episode."""

import threading
import time
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from tetherlm.chat.messages import ChatPrompt, Message, Messages, link_calls
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.tree import Ids
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.server.completion import LOCATION, Completion, ServedModel
from tetherlm.server.request import ApiError, ChatRequest


class StatelessSession:
    """For `serve`. Each request is rendered afresh, and `params` fill in the settings that it leaves out."""

    streams_early = True

    def __init__(self, model: ServedModel, params: SamplingParams, seed: int) -> None:
        self._model, self._params = model, params
        self._keys = (sample_key(seed, "serve", number) for number in count())

    def start(self, request: ChatRequest, is_retry: bool) -> Completion:
        prompt = self._model.prompt_of(request)
        params = replace(
            self._params,
            max_length=request.token_limit or self._params.max_length,
            temperature=self._params.temperature if request.temperature is None else request.temperature,
            top_k=max(0, request.top_k or 0),
            top_p=request.top_p or 1.0,
        )
        key = next(self._keys) if request.seed is None else sample_key(request.seed)
        return Completion(
            self._model, request, prompt, tuple(self._model.chat.encode([prompt])[0]), key, params
        )

    def abandon(self, completion: Completion) -> None:
        completion.future.cancel()


class Segment(NamedTuple):
    """Requests that each continued the one before. `messages` are the turns that followed `prompt`."""

    episode: Episode
    prompt: Messages
    messages: Messages


@dataclass(eq=False)
class _Exchange:
    """A request and its reply. Equal requests have one `digest`, and are told apart by `repeat`."""

    completion: Completion
    messages: Messages
    meanings: list[object]
    parent: "_Exchange | None"
    digest: int
    repeat: int


class EpisodeSession:
    """Keeps the ids behind each reply, so that a request which continues one never tokenizes it again.

    Random numbers follow from `key` and a request's own tokens, and not from when it arrives.
    `params.max_length` is the budget of sampled tokens for all requests together.
    """

    # An agent must not act on a part of a reply, since only whole ones are trained on.
    streams_early = False

    def __init__(self, model: ServedModel, params: SamplingParams, key: int) -> None:
        self._model, self._params, self._key = model, params, key
        self._exchanges: list[_Exchange] = []
        self._lock = threading.RLock()
        self._pending, self._idle_since, self._idle_seconds = 0, time.monotonic(), 0.0
        self._was_too_long = False

    @property
    def own_seconds(self) -> float:
        """The time so far in which no request was waiting for the model."""
        with self._lock:
            return self._idle_seconds + (0 if self._pending else time.monotonic() - self._idle_since)

    @property
    def ran_out(self) -> bool:
        """Whether the budget is spent, or the last request was too long for the model."""
        return self._was_too_long or self._tokens_left() < 1

    @property
    def replies(self) -> list[Completion]:
        """Those that the agent received, in the order in which it asked."""
        return [one.completion for one in self._exchanges if one.completion.is_delivered]

    def start(self, request: ChatRequest, is_retry: bool) -> Completion:
        try:
            completion = self._start(request, is_retry)
        except ApiError as error:
            self._was_too_long = error.code == "context_length_exceeded"
            raise
        self._was_too_long = completion.is_abandoned = False
        return completion

    def abandon(self, completion: Completion) -> None:
        """Sampling goes on, and a retry gets the reply."""
        completion.is_abandoned = not completion.is_delivered

    def close(self) -> None:
        for exchange in self._exchanges:
            exchange.completion.future.cancel()

    def segments(self) -> list[Segment]:
        """Each token that the agent received is marked in exactly one of them."""
        delivered = [one for one in self._exchanges if one.completion.is_delivered]
        # Where several requests continue one reply, the same one goes on in its segment on every run.
        following = {one.parent: one for one in sorted(delivered, key=lambda one: one.completion.key)}
        segments = []
        for first in delivered:
            if not (first.parent and following[first.parent] is first):
                chain = [first]
                while chain[-1] in following:
                    chain.append(following[chain[-1]])
                segments.append(_joined(chain))
        return segments

    def _start(self, request: ChatRequest, is_retry: bool) -> Completion:
        prompt = self._model.prompt_of(request)
        assert isinstance(prompt.prompt, list)
        messages = link_calls(prompt.prompt, LOCATION)
        meanings = list(map(_meaning, messages))
        parent, context = self._context_of(prompt, meanings)
        digest = sample_key(
            repr((context, request.token_limit, request.stop, request.tool_choice, request.seed))
        )
        equal = [one.completion for one in self._exchanges if one.digest == digest]
        # A retry may arrive before we have seen its first attempt's connection close.
        if earlier := [one for one in equal if one.is_abandoned] or equal[-1:] * is_retry:
            return earlier[0]
        with self._lock:
            if (left := self._tokens_left()) < 1:
                raise ApiError(
                    f"The episode has sampled all of its {self._params.max_length} tokens "
                    "(max_completion_length), and must end.",
                    "token_budget_exceeded",
                )
            key, params = sample_key(self._key, digest, len(equal)), replace(self._params, max_length=left)
            completion = Completion(
                self._model, request, prompt, context, key, params, must_stop=lambda: self._tokens_left() < 0
            )
            self._exchanges.append(_Exchange(completion, messages, meanings, parent, digest, len(equal)))
            self._idle_seconds, self._pending = self.own_seconds, self._pending + 1
        completion.future.add_done_callback(self._on_sampled)
        return completion

    def _context_of(self, prompt: ChatPrompt, meanings: list[object]) -> tuple[_Exchange | None, Ids]:
        """The exchange that the request continues, if any, and the ids after which the model replies."""
        chat, messages = self._model.chat, prompt.prompt
        assert isinstance(messages, list)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        last = replies[-1] if replies else len(messages)
        parents = [
            one
            for one in self._exchanges
            if one.completion.is_delivered
            and one.completion.has_end_token
            and (one.completion.prompt.tools, one.completion.prompt.variables)
            == (prompt.tools, prompt.variables)
            and [*one.meanings, _meaning(one.completion.message)] == meanings[: last + 1]
        ]
        if parents and (added := messages[last + 1 :]):
            parent = max(parents, key=lambda one: (one.repeat, one.digest))
            if ids := chat.after_reply(parent.completion.prompt, messages[last], added):
                return parent, (*parent.completion.context, *parent.completion.ids, *ids)
        return None, tuple(chat.encode([prompt])[0])

    def _tokens_left(self) -> int:
        with self._lock:
            return self._params.max_length - sum(one.completion.reserved_tokens for one in self._exchanges)

    def _on_sampled(self, _: object) -> None:
        with self._lock:
            self._pending, self._idle_since = self._pending - 1, time.monotonic()


def _meaning(message: Message) -> object:
    """What is left of a message after a client has stored it, dropped its reasoning and sent it back."""
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()
    ]
    return message["role"], message["content"].strip(), calls


def _joined(chain: list[_Exchange]) -> Segment:
    prompt_ids, last = chain[0].completion.context, chain[-1].completion
    mask: list[bool] = []
    logprobs: list[float] = []
    messages: Messages = []
    for exchange in chain:
        completion = exchange.completion
        mask += [False] * (len(completion.context) - len(prompt_ids) - len(mask)) + [True] * len(
            completion.ids
        )
        logprobs += completion.future.result().logps
        messages += [*exchange.messages[len(chain[0].messages) + len(messages) :], completion.message]
    episode = Episode(prompt_ids, (*last.context, *last.ids)[len(prompt_ids) :], mask, logprobs)
    return Segment(episode, chain[0].messages, messages)
