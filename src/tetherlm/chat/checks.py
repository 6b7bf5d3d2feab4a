"""Refuses a conversation unless the template shows all of it, and only the assistant's part is learned."""

import re

from tetherlm.chat.messages import ChatPrompt, Message, Messages, is_unfinished
from tetherlm.chat.template import CHATML_TOOLS
from tetherlm.chat.text_codec import unguarded
from tetherlm.chat.trials import with_value
from tetherlm.chat.turns import TurnFormat, any_of
from tetherlm.errors import InputError

_SENTINEL = re.compile(r"sentinel_\d+_[a-z]+_\d+_")
_TOOLS_FIX = f"Pass --chat-template-path {CHATML_TOOLS}."
_PARTS = {
    "content": ("an assistant's text", "Give it a turn of its own, or pass another --chat-template-path."),
    "reasoning": ("an assistant's reasoning", "Remove it, move it into the content, or change the template."),
    "call": ("an assistant's tool calls", _TOOLS_FIX),
}


class ContentCheck:
    """Real text may repeat, so a twin of the conversation has a unique sentinel for each piece of it."""

    def __init__(self, turns: TurnFormat) -> None:
        self._turns, self._template = turns, turns.template
        self._layout = re.compile(rf"\s+|{any_of(turns.think_tags).pattern}")
        self._passed: set[int] = set()

    def require_shown(self, messages: Messages, prompt: ChatPrompt) -> None:
        """For a prompt: the model must see every message."""
        self._check_twin(messages, len(messages), None, prompt)

    def require_learned(
        self, before: Messages, new: int, turn: Message, reply: str, prompt: ChatPrompt
    ) -> None:
        """`reply` must be all of `turn` and no more, and the model must see the last `new` messages."""
        self._check_twin(before, new, turn, prompt)
        # A template may also act on what the text says. It is free to move spaces and the reasoning's tags.
        learned = self._layout.sub("", unguarded(reply))
        pieces = [("content", turn["content"]), ("reasoning", turn.get("reasoning_content") or "")]
        pieces += [("call", call["function"]["name"]) for call in turn.get("tool_calls", ())]
        for part, text in pieces:
            if self._layout.sub("", text) not in learned:
                raise _refusal(prompt, "drops or changes part of", turn, part)

    def _check_twin(self, before: Messages, new: int, turn: Message | None, prompt: ChatPrompt) -> None:
        messages = [*before, turn] if turn else before
        shapes = [(one["role"], *map(len, _sentinels(0, one).values())) for one in messages]
        key = hash((*shapes, new, len(before), bool(prompt.tools), repr(prompt.variables)))
        if key in self._passed:
            return
        sentinels = [_sentinels(number, message) for number, message in enumerate(messages)]
        twin = list(map(_planted, messages, sentinels))
        asks = bool(turn) or not is_unfinished(before)
        context = self._template.render(twin[: len(before)], prompt, add_generation_prompt=asks)
        shown = set(_SENTINEL.findall(context))
        for message, parts in list(zip(before, sentinels, strict=False))[-new:]:
            # Mistral's templates show the system text only when a user has just spoken.
            if message["role"] != "system" or before[-1]["role"] != "tool":
                part = "call" if message["role"] == "assistant" else "content"
                if not shown.issuperset(parts[part]):
                    raise _refusal(prompt, "leaves out", message, part)
        if turn:
            learned = _SENTINEL.findall(self._turns.split(context, twin[:-1], twin[-1], prompt)[1])
            for part, own in sentinels[-1].items():
                if any(learned.count(sentinel) != 1 for sentinel in own):
                    fault = "repeats" if set(own) <= set(learned) else "leaves out"
                    raise _refusal(prompt, fault, turn, part)
            if len(learned) > sum(map(len, sentinels[-1].values())):
                raise InputError(
                    f"{prompt.location}: the chat template writes another message's text inside an "
                    "assistant's turn, where it would be learned. Pass another --chat-template-path."
                )
        self._passed.add(key)


def _sentinels(number: int, message: Message) -> dict[str, list[str]]:
    counts = {
        "content": bool(message["content"].strip()),
        "reasoning": bool(message.get("reasoning_content", "").strip()),
        "call": len(message.get("tool_calls", ())),
    }
    return {part: [f"sentinel_{number}_{part}_{n}_" for n in range(count)] for part, count in counts.items()}


def _planted(message: Message, sentinels: dict[str, list[str]]) -> Message:
    twin = message | {"content": "".join(sentinels["content"])}
    if sentinels["reasoning"]:
        [twin["reasoning_content"]] = sentinels["reasoning"]
    if sentinels["call"]:
        twin["tool_calls"] = list(map(with_value, message["tool_calls"], sentinels["call"]))
    return twin


def _refusal(prompt: ChatPrompt, fault: str, message: Message, part: str) -> InputError:
    role = message["role"]
    name, fix = _PARTS[part] if role == "assistant" else (f"a {role} message", _TOOLS_FIX)
    return InputError(f"{prompt.location}: the chat template {fault} {name}. {fix}")
