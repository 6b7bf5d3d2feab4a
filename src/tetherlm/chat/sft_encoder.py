"""An example as episodes. Each assistant turn is learned in the very context that it would be sampled in."""

import json
import logging
from contextlib import suppress

from tetherlm.chat.format import ChatFormat, ChatPrompt, DataRow, Rendered
from tetherlm.chat.template import CHATML_TOOLS, Message, Messages
from tetherlm.chat.text_codec import unguarded
from tetherlm.errors import InputError
from tetherlm.ops.episode import Episode
from tetherlm.ops.tree import common_length
from tetherlm.text import excerpt

log = logging.getLogger(__name__)

# A turn's context, and the context with the turn, as text.
Turn = tuple[Rendered, Rendered]


class SftEncoder:
    """A turn's tokens are those that it adds to its context, so a template needs no generation markers."""

    def __init__(self, chat: ChatFormat) -> None:
        self._encoder, self._end_ids = chat, (end_ids := chat.end_ids)
        self._warned: set[str] = set()
        eos = self._encoder.codec.tokenizer.eos_token_id
        if eos is None and not end_ids:
            raise InputError("This model has no token that ends a text. Set its tokenizer's eos_token.")
        unknown = self._encoder.codec.tokenizer.unk_token_id
        self._unknown = None if unknown in (eos, *end_ids) else unknown
        self._end: int = end_ids[0] if eos is None else eos

    def episodes(self, example: DataRow, limit: int | None = None) -> list[Episode] | None:
        """Several if the template rewrites earlier turns. None if a text is surely over `limit` tokens."""
        turns = self._turns(example)
        if limit and any(self._encoder.codec.surely_exceeds(whole.text, limit) for _, whole in turns):
            return None
        is_chat = bool(turns[0][0].text) and self._messages(example) is not None
        sequences: list[tuple[list[int], list[bool]]] = []
        for turn in turns:
            context, whole = self._encoder.encode_rendered(turn)
            if self._unknown in whole:
                self._warn_once(
                    "unknown",
                    f"{example.location}: the model's vocabulary lacks some of this text, which it therefore "
                    "sees and learns as its unknown token. Change that text, or use another model.",
                )
            start = max(1, common_length(context, whole))
            ends = [place for place in range(start, len(whole)) if whole[place] in self._end_ids]
            # What a template puts after the end token is not the model's to write.
            whole = whole[: ends[0] + 1] if is_chat and ends else whole
            whole += [self._end] * (len(whole) <= start or whole[-1] not in self._end_ids)
            mask = [place >= start for place in range(len(whole))]
            if (
                sequences
                and whole[: len(sequences[-1][0])] == sequences[-1][0]
                and start >= len(sequences[-1][0])
            ):
                earlier = sequences.pop()[1]
                mask[: len(earlier)] = earlier
            sequences.append((whole, mask))
        firsts = (mask.index(True) for _, mask in sequences)
        return [
            Episode.of(ids[:at], ids[at:], mask[at:])
            for (ids, mask), at in zip(sequences, firsts, strict=True)
        ]

    def _messages(self, example: DataRow) -> Messages | None:
        """The prompt as a conversation, or None for text that is used as it is."""
        is_text = isinstance(example.prompt, str) and example.columns["answer"] is None
        return None if is_text else self._encoder.as_messages(ChatPrompt(example.prompt, example.location))

    def _turns(self, example: DataRow) -> list[Turn]:
        answer, messages, template = (
            example.columns["answer"],
            self._messages(example),
            self._encoder.template,
        )
        if messages is None or template is None:
            assert isinstance(example.prompt, str)
            if isinstance(answer, list):
                raise InputError(
                    f"{example.location}: the answer is a list of messages, but the prompt does not go "
                    f"through a chat template. Give both as text, or pass "
                    f"--chat-template-path {CHATML_TOOLS}."
                )
            opening = self._encoder.opening
            context = "" if answer is None else example.prompt
            return [(Rendered(context, opening), Rendered(example.prompt + (answer or ""), opening))]

        tools, location = self._encoder.with_tools(example).tools, example.location
        first = 1 if answer is None else len(messages)
        replies = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer or []
        messages, turns = list(map(_with_parsed_arguments, [*messages, *replies])), []
        for place in (
            place for place in range(first, len(messages)) if messages[place]["role"] == "assistant"
        ):
            before, turn = messages[:place], messages[place]
            continues = place == first and answer is not None and template.continues(before)
            context = template.render(before, location, tools, continues=continues)
            if continues:
                before, turn = before[:-1], turn | {"content": before[-1]["content"] + turn["content"]}
            whole = template.render([*before, turn], location, tools, for_reply=False)
            self._require_shown(
                turn, unguarded(whole[common_length(context, whole) * (not continues) :]), location
            )
            if not whole.startswith(context) and not continues:
                self._warn_once(
                    "opening",
                    f"{location}: when the model is asked for a reply, the chat template opens it with "
                    f"{excerpt(unguarded(context[common_length(context, whole) :]))}, which this example's "
                    "reply lacks. So the reply is learned in another context than it will be sampled in. "
                    "Give the examples reasoning, or change --chat-template-kwargs or --chat-template-path.",
                )
            turns.append((Rendered(context, []), Rendered(whole, [])))
        return turns

    def _require_shown(self, turn: Message, added: str, location: str) -> None:
        names = [str(call.get("function", call).get("name")) for call in turn.get("tool_calls") or ()]
        if not all(name in added for name in names):
            raise InputError(
                f"{location}: the chat template leaves out an assistant's tool calls, so they cannot be "
                f"learned. Pass --chat-template-path {CHATML_TOOLS}."
            )
        # A template may move or trim the spaces, and may write the opening tag of thoughts itself.
        texts = ("".join(str(turn.get(field) or "").split()) for field in ("content", "reasoning_content"))
        shown = "".join(added.split())
        if any(text.removeprefix("<think>") not in shown for text in texts):
            self._warn_once(
                "dropped",
                f"{location}: the chat template drops or changes part of an assistant's turn, such as its "
                "reasoning. Only what it shows is learned; --dry-run prints that.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s Later rows are not named.", message)


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's format holds a call's arguments as JSON text, which a template would quote a second time."""
    calls = []
    for call in message.get("tool_calls") or ():
        with suppress(ValueError, TypeError, KeyError):
            call = call | {
                "function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
            }
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message
