"""From a request to token ids, and from the ids that are sampled to a message."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tetherlm.chat.format import ChatFormat
from tetherlm.chat.messages import ChatPrompt, Message, read_tools
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.tree import Ids
from tetherlm.readers.messages import read_messages
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampling import SamplingParams, StopStrings
from tetherlm.server.request import ApiError, ChatRequest

# It takes a prompt and a random key from any thread, and fills the future unless that was cancelled.
Sample = Callable[[Ids, int, SamplingParams, Future[Generation]], None]

LOCATION = "The request"
# A stream holds back this many characters, which may turn out to be part of a tag such as </think>.
_LONGEST_TAG = 16
# These are arguments of `apply_chat_template`, which a client must not be able to set.
_RESERVED = ("chat_template", "tools", "tokenize", "return_assistant_tokens_mask")


@dataclass(frozen=True)
class ServedModel:
    """`context_length` is the most tokens in one of its sequences, if it has a limit."""

    chat: ChatFormat
    context_length: int | None
    vocab_size: int
    sample: Sample

    def prompt_of(self, request: ChatRequest) -> ChatPrompt:
        tools = read_tools({"tools": request.tools}, "", LOCATION)
        for tool, given in zip(tools, request.tools or (), strict=True):
            # Nulls were dropped as a data set's padding, but a client means its `"default": null`.
            if isinstance(given.get("function"), dict) and given["function"].get("parameters"):
                tool["function"]["parameters"] = given["function"]["parameters"]
        if tools and request.tool_choice != "none":
            _check_tools(self.chat)
        variables = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        variables |= request.chat_template_kwargs or {}
        if reserved := variables.keys() & _RESERVED:
            raise ApiError(f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.")
        turns = [one | {"content": ""} if one.get("content", "") is None else one for one in request.messages]
        messages, limit = read_messages(turns, LOCATION), self.context_length
        # Tokenizing the whole of a huge prompt could take more memory than the model does.
        if limit and self.chat.codec.surely_exceeds("".join(one["content"] for one in messages), limit):
            raise self.too_long(f"over {limit}")
        return ChatPrompt(
            messages, LOCATION, tools, variables, may_continue=bool(request.continue_final_message)
        )

    def too_long(self, tokens: object) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self.context_length} tokens, and the messages have "
            f"{tokens}, which leaves no room for a reply. Shorten them.",
            "context_length_exceeded",
            param="messages",
        )


def check_chat_template(chat: ChatFormat) -> None:
    chat.render(ChatPrompt([{"role": "user", "content": "1"}], "A request to the chat endpoint"))


@lru_cache(maxsize=1)
def _check_tools(chat: ChatFormat) -> None:
    chat.check_multi_turn(with_tools=True, with_replies=False)


class Completion:
    """One reply, which is sampled from the moment that this is made. Make it on the server's event loop.

    `must_stop` is asked after each token, on the sampler's thread.
    """

    def __init__(
        self,
        model: ServedModel,
        request: ChatRequest,
        prompt: ChatPrompt,
        context: Ids,
        key: int,
        params: SamplingParams,
        must_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._chat, self._must_stop, self._run_stops = model.chat, must_stop, params.stops
        self.prompt, self.context, self.key = prompt, context, key
        self.tools = () if request.tool_choice == "none" else prompt.tools
        self._stops = StopStrings(request.stop_strings, model.chat.codec) if request.stop else None
        self._most_calls = 1 if request.parallel_tool_calls is False else None
        self._so_far: Sequence[int] = ()
        self.is_delivered = self.is_abandoned = False

        if not context or max(context) >= model.vocab_size:
            raise ApiError("The messages give no tokens, or one that the model lacks. Change them.")
        room = model.context_length - len(context) if model.context_length else params.max_length
        if room < 1:
            raise model.too_long(len(context))
        length = min(params.max_length, request.token_limit or room, room)
        self.future: Future[Generation] = Future()
        self.done = asyncio.wrap_future(self.future)
        model.sample(context, key, replace(params, max_length=length, stops=self._on_token), self.future)

    @cached_property
    def ids(self) -> Ids:
        return tuple(self.future.result().turn)

    @property
    def has_end_token(self) -> bool:
        return self.ids[-1] in self._chat.end_ids

    @property
    def is_whole(self) -> bool:
        """Whether `message` stands for all that was sampled, up to an end token."""
        return self.has_end_token and self.message.get("tool_calls") == self._sampled.get("tool_calls")

    @property
    def reserved_tokens(self) -> int:
        """Those that it has sampled, and the one that it is sampling."""
        if not self.future.done():
            return len(self._so_far) + 1
        return 0 if self.future.cancelled() or self.future.exception() else len(self.ids)

    @cached_property
    def message(self) -> Message:
        calls = self._sampled.get("tool_calls")
        return self._sampled | ({"tool_calls": calls[: self._most_calls]} if calls else {})

    @cached_property
    def _sampled(self) -> Message:
        ids: Sequence[int] = self.ids
        if self._stops and not self.has_end_token and self._stops(ids):
            text = self._chat.codec.decode(ids, skip_special_tokens=False)
            [ids] = self._chat.codec.encode(
                [min((text.split(one)[0] for one in self._stops.strings), key=len)]
            )
        message = self._parsed(ids)
        for index, call in enumerate(message.get("tool_calls") or ()):
            # Mistral's templates take only ids of nine characters.
            call["id"] = call.get("id") or f"{sample_key(self.key, index) % 16**9:09x}"
        return message

    @property
    def finish_reason(self) -> str:
        if not (self.has_end_token or self._has_stop_string(self.ids)):
            return "length"
        return "tool_calls" if self.message.get("tool_calls") else "stop"

    def settled_text(self) -> dict[str, str]:
        """The content and reasoning so far, less the end that a stop string or a tag may still take back."""
        message = self._parsed(self._so_far)
        held = max([_LONGEST_TAG, *map(len, self._stops.strings if self._stops else ())])
        return {name: message.get(name, "")[:-held] for name in ("reasoning_content", "content")}

    def _parsed(self, ids: Sequence[int]) -> Message:
        """A call that is malformed, or that no tool was offered for, stays text."""
        parsed = self._chat.parse_reply(ids, self.context, self.tools)
        if parsed and (self.tools or not parsed.get("tool_calls")):
            return parsed
        return {"role": "assistant", "content": self._chat.codec.decode(ids)}

    def _on_token(self, turn: Sequence[int]) -> bool:
        self._so_far = turn
        return self.future.cancelled() or self._must_stop() or self._has_stop_string(turn)

    def _has_stop_string(self, turn: Sequence[int]) -> bool:
        return any(stops and stops(turn) for stops in (self._stops, self._run_stops))
