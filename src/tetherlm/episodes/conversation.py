"""One episode's turns, as messages, and the rule for when it goes on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tetherlm.chat.format import ChatFormat
from tetherlm.chat.messages import ChatPrompt, Message, Messages
from tetherlm.episodes.environment import EnvironmentSession, Response
from tetherlm.episodes.trajectory import Trajectory, Transcript
from tetherlm.rollout.generation import Generation


class TurnRules(NamedTuple):
    """What all of a job's conversations share."""

    chat: ChatFormat
    is_multi_turn: bool
    reads_calls: bool
    max_rounds: int | None
    skips_special_tokens: bool


@dataclass(eq=False)
class Conversation:
    rules: TurnRules
    prompt: ChatPrompt
    session: EnvironmentSession
    generation: Generation
    messages: Messages = field(default_factory=list)
    _last_turn: list[int] = field(default_factory=list)
    _rounds: int = 0
    _calls: int = 0
    _errors: int = 0
    _is_cut_off: bool = False

    def take_turn(self) -> bool:
        """Notes the turn that has just stopped, and says whether the environment or a tool is to respond."""
        generation, rules = self.generation, self.rules
        self._last_turn, self._is_cut_off = generation.turn, generation.stop == "length"
        self.messages.append(
            self._parsed() or {"role": "assistant", "content": self._text(rules.skips_special_tokens)}
        )
        # The last turn's calls are not run. But `user_reply` still hears it, since a game may be won there.
        may_call = self._rounds != rules.max_rounds or not self.messages[-1].get("tool_calls")
        is_heard = rules.is_multi_turn and generation.stop == "end" and may_call
        return is_heard and self.session.responds_to(self.messages[-1])

    def take_response(self, response: Response) -> list[int]:
        """The tokens to insert. There are none if the episode ends here."""
        if self._rounds == self.rules.max_rounds:
            return []
        self._rounds += 1
        self._calls += sum(message["role"] == "tool" for message in response.messages)
        self._errors += response.errors
        if response.timed_out:
            self.messages, self._is_cut_off = self.messages + response.messages, True
        if response.timed_out or not response.messages:
            return []
        # Tokenizing the whole of a huge result could take more memory than training does.
        text = "".join(message["content"] for message in response.messages)
        if self.rules.chat.codec.surely_exceeds(text, self.generation.tokens_left):
            self._is_cut_off = True
            return []
        ids = self.rules.chat.after_reply(self.prompt, self.messages[-1], response.messages)
        self._is_cut_off = len(ids) >= self.generation.tokens_left
        if len(ids) > self.generation.tokens_left:
            return []
        self.messages += response.messages
        return ids

    def trajectory(self) -> Trajectory:
        rules, last = self.rules, next(one for one in reversed(self.messages) if one["role"] == "assistant")
        return Trajectory(
            [self.generation.episode],
            last["content"],
            finished=not self._is_cut_off,
            transcript=Transcript(self.messages, self._calls, self._errors) if rules.is_multi_turn else None,
            text_with_tags=last["content"] if rules.reads_calls else self._text(skips_special_tokens=False),
        )

    def _parsed(self) -> Message | None:
        if not self.rules.reads_calls:
            return None
        context = [*self.generation.prompt, *self.generation.ids[: self.generation.turn_start]]
        return self.rules.chat.parse_reply(self.generation.turn, context, self.prompt.tools)

    def _text(self, skips_special_tokens: bool) -> str:
        """Of the last turn, without its end token."""
        turn = self._last_turn
        # An end token that is not special stays, unless tags are kept: it may be a full stop.
        ended = turn[-1] in self.generation.sampling.end_ids and not skips_special_tokens
        return self.rules.chat.codec.decode(turn[:-1] if ended else turn, skips_special_tokens)
