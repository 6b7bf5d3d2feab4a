"""What a sampled reply means as a message: its content, its reasoning and its tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from tetherlm.chat import trials
from tetherlm.chat.messages import ChatPrompt, Message, Schemas
from tetherlm.chat.tool_calls import MALFORMED, CallSyntax
from tetherlm.chat.trials import ASKING, CALLING, SAYING, TEXT, THOUGHT
from tetherlm.chat.turns import MARKER, TurnFormat, any_of
from tetherlm.errors import InputError

# A template that leaves calls to the turn's text describes them to the model like this.
_DESCRIBED_CALL = re.compile(r'(<[^<>\s]+>)\s*\{"name":[^\n]*"arguments":[^\n]*\}\s*(</[^<>\s]+>)')
# Only the opening of the turn matters to how it is read.
_CONTEXT_TOKENS = 64


class ReplyParser:
    """Uses the tokenizer's response template if it has one, and else what trial replies look like."""

    def __init__(self, turns: TurnFormat) -> None:
        self._turns, self._tokenizer = turns, turns.template.tokenizer
        self._has_response_template = bool(getattr(self._tokenizer, "response_template", None))
        thinking = {"reasoning_content": THOUGHT}
        saying = [self._trial(turn) for turn in (SAYING, SAYING | thinking)]
        calling = [self._trial(turn) for turn in (CALLING, CALLING | thinking, CALLING | {"content": TEXT})]
        double = self._trial(trials.CALLING_TWICE) if turns.template.shows_parallel_calls else ""
        if not turns.template.shows_calls and (
            tags := _DESCRIBED_CALL.search(turns.template.trial(ASKING, tools=True))
        ):
            calling = [tags[1] + json.dumps(trials.CALL) + tags[2]]
        self._syntax: CallSyntax | None = None
        with suppress(*MALFORMED):
            syntax = CallSyntax([text for text in calling if trials.KEY in text], double)
            saying += [syntax.extract(text, ())[0] for text in calling]
            self._syntax = syntax  # It has read the trials back.
        # What the template writes around a turn's content is no part of that.
        pieces = {
            piece.strip() for text in saying for piece in any_of([TEXT, turns.header.strip()]).split(text)
        }
        self._framing = any_of(filter(MARKER.search, {*pieces, turns.header.strip()}))

    @property
    def reads_calls(self) -> bool:
        return self._has_response_template or self._syntax is not None

    def parse(self, ids: Sequence[int], context: Sequence[int], tools: Schemas) -> Message | None:
        """See `ChatFormat.parse_reply`."""
        codec, opening = self._turns.template.codec, list(context[-_CONTEXT_TOKENS:])
        body = ids[:-1] if ids and ids[-1] in self._turns.end_ids else ids
        try:
            if not self._has_response_template:
                return self._read(codec.decode(body, False), codec.decode(opening, False), tools)
            parsed = self._tokenizer.parse_response(list(ids), prefix=opening, tools=list(tools))
            for function in (call["function"] for call in parsed.get("tool_calls") or ()):
                function["arguments"] = {} if function.get("arguments") is None else function["arguments"]
                if not isinstance(function["name"], str):
                    return None
        except MALFORMED:
            return None
        if reasoning := parsed.pop("thinking", None):
            parsed["reasoning_content"] = reasoning
        ending = self._tokenizer.decode(ids[len(body) :])
        return parsed | {"content": (parsed.get("content") or "").removesuffix(ending)}

    def _read(self, text: str, opening: str, tools: Schemas) -> Message:
        reasoning, text = self._split_reasoning(text, opening)
        text, calls = self._syntax.extract(text, tools) if self._syntax and tools else (text, [])
        message = {"role": "assistant", "content": self._framing.sub("", text).strip()}
        extras = {"reasoning_content": reasoning.strip(), "tool_calls": calls}
        return message | {name: value for name, value in extras.items() if value}

    def _split_reasoning(self, text: str, opening: str) -> tuple[str, str]:
        opens, closes = self._turns.think_tags
        prefill = opening.rpartition(self._turns.header or opens)[2]
        if text.lstrip().startswith(opens) or opens in prefill.rpartition(closes)[2]:
            reasoning, _, text = text.lstrip().removeprefix(opens).partition(closes)
            return reasoning, text
        return "", text

    def _trial(self, turn: Message) -> str:
        """What the model would write for this turn, less its reasoning and its end token."""
        template, prompt = self._turns.template, ChatPrompt("", "", trials.TOOLS * ("tool_calls" in turn))
        try:
            context = template.render([ASKING], prompt, add_generation_prompt=True)
            context, reply = self._turns.split(context, [ASKING], template.prepare([turn], "")[0], prompt)
        except InputError:
            return ""
        return self._split_reasoning(re.sub(f"(?:{self._turns.ends.pattern})$", "", reply), context)[1]
