"""Where an assistant's turn starts and ends, as trial conversations show it for one chat template."""

import re
from collections.abc import Collection, Iterable

from tetherlm.chat import trials
from tetherlm.chat.messages import ChatPrompt, Message, Messages
from tetherlm.chat.template import ChatTemplate
from tetherlm.chat.text_codec import unguarded
from tetherlm.chat.trials import ANSWERING, ASKING, CALLING, QUESTION, RESULT, SAYING, TEXT, THOUGHT
from tetherlm.errors import InputError
from tetherlm.ops.tree import common_length
from tetherlm.text import excerpt

MARKER = re.compile(r"<[^<>\n]+>|\[/?[A-Z_ ]+\]")
_UNIT = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


class TurnFormat:
    """`header` opens a reply, `think_tags` stand around its reasoning, and each of `end_ids` ends it."""

    def __init__(self, template: ChatTemplate, declared_end_ids: Collection[int]) -> None:
        self.template = template
        # What follows a user's text when a reply is asked for.
        self.generation_prompt = template.trial(ASKING, for_reply=True).partition(QUESTION)[2]
        added = {token.content: id_ for id_, token in template.tokenizer.added_tokens_decoder.items()}
        declared = {text for text, id_ in added.items() if id_ in declared_end_ids}
        self._text_end, self._call_end, earlier_end = self._find_end_tokens(declared)
        ends = {*declared, self._text_end, self._call_end}
        self.own_end_ids = {added[text] for text in (self._text_end, self._call_end) if text in added}
        self.end_ids = {*declared_end_ids, *self.own_end_ids}
        self.ends, self._closings = any_of(ends), any_of({*ends, earlier_end})
        template.guard_in_own_turns(ends)
        self._runs_of_ends = re.compile(rf"({self.ends.pattern})(?:\s*(?:{self.ends.pattern}))*")

        opening = _shared_start(self.generation_prompt, self._text_after(QUESTION, SAYING))
        self.think_tags = self._find_think_tags(opening)
        # What closes the user's turn is left out, since a tool's result may close differently.
        closed = self._closings.search(opening) or MARKER.search(opening)
        tags, unclosed = any_of(self.think_tags), opening[closed.end() if closed else 0 :].lstrip()
        self.header = tags.split(unclosed)[0] or tags.split(opening)[0]

    @property
    def closing(self) -> str:
        """The end token of a last reply, and what follows it."""
        last = self._text_after(TEXT, SAYING).removesuffix(self.header)
        return "".join(last.partition(self._text_end)[1:]) if self._text_end else ""

    def split(self, context: str, before: Messages, turn: Message, prompt: ChatPrompt) -> tuple[str, str]:
        """The text that `turn` is learned after, and its own text as far as its end token.

        `context` is what the template gives when it is asked for a reply to the messages `before`.
        """
        whole = self.template.render([*before, turn], prompt)
        if whole.startswith(context):
            reply = whole[len(context) :]
        else:
            context, reply = self._realign(context, whole, before, turn, prompt)
        # A template may follow the turn's end token with one for the whole document.
        ends = list(self._runs_of_ends.finditer(reply))
        if not ends:
            end = self._call_end if "tool_calls" in turn else self._text_end
            # Some templates always go on to open another reply.
            return context, reply.removesuffix(self.header) + (end or self.template.tokenizer.eos_token or "")
        if len(ends) > 1:  # Some templates add a turn of their own after the last.
            added = self._runs_of_ends.findall(self._with_stand_in(before, prompt)[1])[1:]
            ends = ends[: len(ends) - len(added)] or ends[:1]
        # A call may be a turn of its own. The empty one before it would teach the model to say nothing.
        start = ends[0].end() if len(ends) > 1 and not reply[: ends[0].start()].strip() else 0
        return context + reply[:start], reply[start : ends[-1].end(1)]

    def after_reply(self, system: Messages, reply: Message, messages: Messages, prompt: ChatPrompt) -> str:
        """The text from the token that closes `reply`, over `messages`, to the start of the next reply."""
        template, stand_in = self.template, SAYING
        if reply.get("tool_calls") and template.shows_calls:
            given = reply["tool_calls"] if template.shows_parallel_calls else reply["tool_calls"][:1]
            values = [*[trials.VALUE] * (len(given) - 1), TEXT]
            calls = list(map(trials.with_value, given, values))
            stand_in = CALLING | {"tool_calls": calls}
        # Some templates write the tools before the last user turn, but the model has seen them already.
        prompt = prompt if reply.get("tool_calls") else prompt._replace(tools=())
        conversation = template.prepare([*system, ASKING, stand_in, *messages], prompt.location)
        text = template.render(conversation, prompt, add_generation_prompt=True).partition(TEXT)[2]
        closing = self._closings.search(text)
        return text[closing.start() :] if closing else ""

    def _realign(
        self, context: str, whole: str, before: Messages, turn: Message, prompt: ChatPrompt
    ) -> tuple[str, str]:
        """For a template that writes what precedes a turn in another way once the turn is there."""
        stand_in = self._with_stand_in(before, prompt)[0]
        start = stand_in.rfind(self.header) + len(self.header)
        _, found, prefill = context.rpartition(self.header) if self.header else ("", "", "")
        (opens, closes), body = self.think_tags, whole[start:]
        if self.ends.search(prefill) and whole.startswith(stand_in):  # The reply goes on an earlier turn.
            return stand_in, whole[len(stand_in) :]
        if context == stand_in + self.header and whole.startswith(stand_in):  # Only the prompt has a header.
            return context, whole[len(stand_in) :]
        if found and whole.startswith(stand_in[:start]):
            if body.startswith(prefill):
                return context, body[len(prefill) :]
            thought, closed, rest = body.lstrip().removeprefix(opens).partition(closes)
            if prefill.strip() == opens and closed:
                return context, thought.lstrip() + closes + rest
            if prefill.strip() == opens:  # The prompt opens a thought that the template does not print.
                thought = turn.get("reasoning_content") or turn["content"].rpartition(closes)[0]
                thought = self.template.guarded(thought.strip().removeprefix(opens).lstrip())
                return context, thought + closes + body
            if prefill.rstrip().endswith(closes) and not (closed and thought.strip()):
                return context, rest.lstrip() if closed else body
            if prefill.rstrip().endswith(closes) or not prefill.strip():
                # A reply with reasoning is learned where it is sampled: with no empty thought before it.
                return context.removesuffix(prefill), body
        raise InputError(
            f"{prompt.location}: the chat template prompts with {excerpt(unguarded(context[-60:]))}, "
            "but does not write a reply after that text, so its tokens cannot be told from the prompt's. "
            "Change --chat-template-kwargs or --chat-template-path."
        )

    def _with_stand_in(self, before: Messages, prompt: ChatPrompt) -> tuple[str, str]:
        """The text before and after a plain reply's."""
        start, _, end = self.template.render([*before, SAYING], prompt).rpartition(TEXT)
        return start, end

    def _text_after(self, text: str, *messages: Message) -> str:
        _, found, after = self.template.trial(ASKING, *messages).rpartition(text)
        return after if found else ""

    def _find_think_tags(self, opening: str) -> tuple[str, str]:
        for turn in (SAYING, CALLING):
            thinking = self._text_after(QUESTION, turn | {"reasoning_content": THOUGHT})
            before, found, after = thinking.partition(THOUGHT)
            if found and (tags := MARKER.findall(before)) and (closing := MARKER.search(after)):
                return before.removeprefix(_shared_start(opening, before)).strip() or tags[-1], closing[0]
        # A template that prints no reasoning may still start a reply with an empty thought.
        empty_thought = self.generation_prompt.removeprefix(opening)
        if len(tags := MARKER.findall(empty_thought)) > 1:
            return empty_thought.rpartition(tags[-1])[0].strip(), tags[-1]
        return "<think>", "</think>"

    def _find_end_tokens(self, declared: set[str]) -> tuple[str, str, str]:
        """Those of a last turn with text, of one with calls, and of an earlier turn. Any may be empty."""
        special = any_of(self.template.codec.special_texts | declared)
        last = self._text_after(TEXT, SAYING)
        earlier = self._text_after(TEXT, SAYING, ASKING).partition(QUESTION)[0]
        last_call = self._text_after(str(trials.NUMBER), CALLING)
        earlier_call = self._text_after(str(trials.NUMBER), CALLING, ANSWERING).partition(RESULT)[0]

        def first(text: str) -> str:
            return found[0] if (found := special.match(text.lstrip())) else ""

        if tokens := special.findall(last):
            closing = special.findall(_shared_start(last, earlier)) or tokens[:1]
            # Some templates always go on to open another turn.
            usual = closing[0] if last == self.generation_prompt else closing[-1]
            end = next((token for token in closing if token in declared), usual)
        else:  # Nothing closes a turn, so the next one's opening does.
            end = first(earlier)
            if end and (opening := first(earlier_call.removeprefix(last_call))):
                return end, opening, end
        earlier_end = end if end in earlier else first(earlier)
        if earlier_end in earlier_call:
            return end, end, earlier_end
        # No end token comes before a result, so the calls have one of their own.
        in_call = special.findall(_shared_start(last_call, earlier_call))
        return end, in_call[-1] if in_call else end, earlier_end


def _shared_start(first: str, second: str) -> str:
    """The start that the texts have in common, in whole words and markers."""
    units = _UNIT.findall(first)
    return "".join(units[: common_length(units, _UNIT.findall(second))])


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts that are not empty."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")
