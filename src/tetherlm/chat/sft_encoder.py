"""An example as episodes. Each assistant turn is learned in the very context that it would be sampled in."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from tetherlm.chat.checks import ContentCheck
from tetherlm.chat.messages import ChatPrompt, Messages, is_unfinished
from tetherlm.chat.turns import TurnFormat
from tetherlm.errors import InputError
from tetherlm.ops.episode import Episode
from tetherlm.ops.tree import common_length

# The text that a turn is learned after, and the turn's own.
Turn = tuple[str, str]
# With more turns than this, measuring a conversation first costs little beside splitting it.
_FEW_TURNS = 4


class SftEncoder:
    """Turns share an episode unless the template rewrites earlier ones, as by dropping their reasoning."""

    def __init__(self, turns: TurnFormat, check: ContentCheck | None) -> None:
        self._turns, self._check = turns, check
        self._template, self._codec = turns.template, turns.template.codec

    def episodes(
        self, messages: Messages, answer: str | Messages | None, prompt: ChatPrompt, limit: int | None
    ) -> list[Episode] | None:
        """See `ChatFormat.episodes`."""
        replies = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer or []
        prefill = ""
        if replies and replies[0]["role"] == "assistant" and is_unfinished(messages):
            *messages, started = messages
            prefill = started["content"]
            replies = [started | replies[0] | {"content": prefill + replies[0]["content"]}, *replies[1:]]
        if replies:
            messages = [message | {"weight": 0} for message in messages]
        messages = self._template.prepare_data([*messages, *replies], prompt.location)
        # A conversation's very first message follows no prompt, so it is only context.
        places = [
            at for at, one in enumerate(messages) if at and one["role"] == "assistant" and "weight" not in one
        ]
        if not places:
            raise InputError(
                f"{prompt.location}: there is nothing to learn, since every assistant turn is marked as not "
                "to be learned. Remove the row."
            )
        last_context = self._template.render(messages[: places[-1]], prompt, add_generation_prompt=True)
        if limit and self._codec.surely_exceeds(last_context, limit):
            return None
        if limit and len(places) > _FEW_TURNS and len(self._codec.encode([last_context])[0]) > limit:
            return None
        turns = self._split(messages, places, prompt, last_context, windowed=True)
        turns = turns or self._split(messages, places, prompt, last_context, windowed=False)
        if limit and any(self._codec.surely_exceeds(reply, limit) for _, reply in turns):
            return None
        if prefill and (content := messages[places[0]]["content"]).startswith(prefill):
            turns[0] = self._after_prefill(*turns[0], prefill, content.removeprefix(prefill))
        return list(self._tokenize(turns))

    def _split(
        self, messages: Messages, places: list[int], prompt: ChatPrompt, last_context: str, windowed: bool
    ) -> list[Turn]:
        """Each turn's texts. There are none if windows do not give the template's own `last_context`.

        To render all that precedes each turn takes quadratic time. So a window of the latest messages shows
        how the context changes from one turn to the next, and that change is made to the whole context.
        """
        turns: list[Turn] = []
        context, previous = "", 0
        for place, window in zip(places, _windows(messages, places, windowed), strict=True):
            is_whole, new = len(window) == place, place - previous
            if is_whole and place == places[-1]:
                seen = last_context
            else:
                seen = self._template.render(window, prompt, add_generation_prompt=True)
            if is_whole:
                context = seen
            else:
                earlier = self._template.render(window[:-new], prompt, add_generation_prompt=True)
                context = _changed(context, earlier, seen)
            opening, reply = self._turns.split(seen, window, messages[place], prompt)
            if self._check:
                self._check.require_learned(window, new, messages[place], reply, prompt)
            turns.append((_changed(context, seen, opening), reply))
            previous = place
        return turns if context == last_context else []

    def _after_prefill(self, context: str, reply: str, prefill: str, rest: str) -> Turn:
        """Moves the given start of a reply into its context. The template may have changed its spaces."""
        prefill = prefill.lstrip().removeprefix(self._turns.think_tags[0])
        words = self._template.guarded(prefill).split()
        given = r"\s*".join(map(re.escape, words)) + r"\s*" * prefill[-1:].isspace()
        # A short prefill may also stand in the template's own text, but there the rest does not follow it.
        following = re.escape(re.split(r"[\s<\[]", rest.lstrip(), maxsplit=1)[0])
        found = re.search(rf"{given}(?=\s*{following})", reply)
        start = found.end() if found else 0
        return context + reply[:start], reply[start:]

    def _tokenize(self, turns: Iterable[Turn]) -> Iterator[Episode]:
        """No token spans an end token, so what turns share up to one is tokenized only once."""
        ends, text = self._turns.ends, ""
        ids: list[int] = []
        mask: list[bool] = []
        # For each end token in `text`: its first character, the one after it, and its place in `ids`.
        cuts = [(0, 0, 0)]
        for context, reply in turns:
            while not context.startswith(text[: cuts[-1][1]]):
                cuts.pop()
            character, after, token = cuts[-1]
            if after < len(text):
                yield _episode(ids, mask)
                mask = [False] * token
            text = context + reply
            before, ids[token:] = self._codec.encode([context[character:], text[character:]])
            start = max(1, token + common_length(before, ids[token:]))
            mask += [False] * (start - len(mask)) + [True] * (len(ids) - start)
            spans = [found.span() for found in ends.finditer(text, after)]
            places = [at for at in range(token + bool(after), len(ids)) if ids[at] in self._turns.end_ids]
            if len(spans) == len(places):
                cuts += [(*span, at) for span, at in zip(spans, places, strict=True)]
        yield _episode(ids, mask)


def _windows(messages: Messages, places: list[int], windowed: bool) -> Iterator[Messages]:
    """For each place, the system text and the messages before it that a template may still rewrite."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for previous, place in zip([0, *places], places, strict=False):
        start = replies[max(0, bisect_left(replies, previous) - 1)]
        asked = bisect_left(users, start)
        if not (windowed and previous and asked):
            yield messages[:place]
            continue
        user = users[asked - 1]
        if bisect_left(users, place) > asked:  # A user's turn may change all the calls since the last one.
            start = user + 1
        yield [*messages[: users[0]], messages[user], *messages[start:place]]


def _changed(text: str, old: str, new: str) -> str:
    """`text`, which ends as `old` does, with the change that makes `new` of `old`. Else it is empty."""
    shared = len(old) if new.startswith(old) else common_length(old, new)
    return text.removesuffix(old[shared:]) + new[shared:] if text and text.endswith(old[shared:]) else ""


def _episode(ids: list[int], mask: list[bool]) -> Episode:
    start = mask.index(True)
    return Episode(ids[:start], ids[start:], mask[start:])
