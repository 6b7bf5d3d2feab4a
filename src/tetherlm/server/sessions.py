"""What the endpoint does with a key's requests: serve each alone, or record them as an agent's episode."""

import threading
import time
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from tetherlm.chat.messages import ChatPrompt, Message, Messages, link_calls
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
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
            top_k=1 if request.top_p == 0 else max(0, request.top_k or 0),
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
    """A request and its reply. Equal requests have one `digest`, and are told apart by `repeat`.

    `added` are the request's `messages` after its last assistant turn.
    """

    completion: Completion
    messages: Messages
    added: Messages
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

    @property
    def messages(self) -> Messages:
        """The turns after the first request, over all segments, so the last is the last reply."""
        return _turns([one for one in self._exchanges if one.completion.is_delivered])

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
        completion.is_abandoned = True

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
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        meanings, known = list(map(_meaning, messages)), max(replies, default=-1) + 1
        parent, added = self._parent(prompt, meanings[:known]), messages[known:]
        chat = self._model.chat
        if parent and added and (ids := chat.after_reply(prompt, messages[known - 1], added)):
            context = (*parent.completion.context, *parent.completion.ids, *ids)
        else:
            parent, context = None, tuple(chat.encode([prompt])[0])

        settings = request.token_limit, request.stop, request.tool_choice, request.seed
        digest = sample_key(repr((context, settings)))
        equal = [one.completion for one in self._exchanges if one.digest == digest]
        if lost := [one for one in equal if one.is_abandoned and not one.is_delivered]:
            return lost[0]
        if equal and is_retry:  # It came before we saw its first attempt's connection close.
            return equal[-1]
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
            self._exchanges.append(
                _Exchange(completion, messages, added, meanings, parent, digest, len(equal))
            )
            self._idle_seconds, self._pending = self.own_seconds, self._pending + 1
        completion.future.add_done_callback(self._on_sampled)
        return completion

    def _parent(self, prompt: ChatPrompt, history: list[object]) -> _Exchange | None:
        """The exchange whose request and reply together mean `history`, under the same tools and template."""
        found = [
            one
            for one in self._exchanges
            if one.completion.is_delivered
            and one.completion.is_whole
            and one.completion.prompt.tools == prompt.tools
            and one.completion.prompt.variables == prompt.variables
            and [*one.meanings, _meaning(one.completion.message)] == history
        ]
        return max(found, key=lambda one: (one.repeat, one.digest), default=None)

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


def _turns(exchanges: list[_Exchange]) -> Messages:
    first, *rest = exchanges
    return [
        first.completion.message,
        *(turn for one in rest for turn in (*one.added, one.completion.message)),
    ]


def _joined(chain: list[_Exchange]) -> Segment:
    mask: list[bool] = []
    logprobs: list[float] = []
    for completion in (one.completion for one in chain):
        mask += [False] * (len(completion.context) - len(mask)) + [True] * len(completion.ids)
        logprobs += completion.future.result().logps
    ids, start = (*completion.context, *completion.ids), len(chain[0].completion.context)
    return Segment(
        Episode(ids[:start], ids[start:], mask[start:], logprobs), chain[0].messages, _turns(chain)
    )
