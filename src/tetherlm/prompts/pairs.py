"""The columns of preference pairs, whose prompt has a column of its own or begins both sides."""

from collections.abc import Sequence
from contextlib import suppress

from tetherlm.errors import InputError
from tetherlm.ops.tree import common_length
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.lookup import Column, Sample, shown, value_at
from tetherlm.readers.messages import Message, as_list, messages_in_text, read_messages, role_of
from tetherlm.readers.names import CHAT_COLUMN_NAMES, CHOSEN_NAMES, REJECTED_NAMES, fold
from tetherlm.readers.records import Record
from tetherlm.settings import PairColumnOptions

Side = str | list[Message]


class PairColumns(Columns):
    """`split` gives the replies as "chosen" and "rejected". With "is_raw", they skip the chat template."""

    answer_names = (CHOSEN_NAMES,)
    noun, learns_answer = "pairs", True
    left_out = "whose two sides are equal, or one of them blank"

    def __init__(self, located: Sequence[tuple[str, Record]], options: PairColumnOptions, _: bool) -> None:
        sample = Sample(located)
        rejected = _side_column(sample, options.rejected_column, "rejected_column", REJECTED_NAMES)
        chosen = _side_column(sample, options.answer_column, "answer_column", CHOSEN_NAMES)
        self._sides, self._other_answers = (chosen, rejected), [rejected]
        first = _read_side(chosen, *located[0])
        self._has_whole_conversations = isinstance(first, list) and first[0]["role"] != "assistant"
        super().__init__(located, options, may_be_empty=True)
        self._may_be_empty = not (self._prompt or self._template)

    def describe(self, has_answers: bool) -> str:
        prompt = "what both begin with" if self._may_be_empty else self._describe_prompt()
        return f"column {' is preferred to '.join(map(shown, self._sides))}; the prompt is {prompt}"

    def leaves_out(self, location: str, record: Record) -> bool:
        sides = [_read_side(column, location, record) for column in self._sides]
        chosen, rejected = (
            [one | {"content": one["content"].strip()} for one in _as_reply(side)] for side in sides
        )
        return chosen == rejected or any(isinstance(side, str) and not side.strip() for side in sides)

    def split(self, location: str, record: Record) -> tuple[Side, Record]:
        prompt, columns = super().split(location, record)
        kept = {name: value for name, value in columns.items() if fold(name) in CHAT_COLUMN_NAMES}
        chosen, rejected = (_read_side(column, location, record) for column in self._sides)
        if isinstance(chosen, list) or isinstance(rejected, list):
            prompt, chosen, rejected = _split_turns(prompt, _as_reply(chosen), _as_reply(rejected), location)
        elif not prompt:
            prompt, chosen, rejected = _split_texts(chosen, rejected)
            kept["is_raw"] = True
        if not prompt:
            raise InputError(
                f"{location}: there is no prompt column, and the two sides do not begin alike. The columns "
                f"are {self._sample.listed()}. Name the prompt with --prompt-column."
            )
        return prompt, kept | {"chosen": chosen, "rejected": rejected}

    def _usual_prompt(self, answer: Column) -> tuple[Column, Column]:
        if not self._has_whole_conversations:
            return super()._usual_prompt(answer)
        # As in TRL, text beside whole conversations only repeats their question.
        prompt = self._sample.find("prompt")
        value = self._sample.values(prompt)[0] if prompt else None
        turns = messages_in_text(value, self._sample.location) if isinstance(value, str) else value
        return prompt if isinstance(turns, list) else (), ()

    def _usual_answer(self) -> Column:
        return self._sides[0]


def _side_column(sample: Sample, given: str | None, setting: str, names: Sequence[str]) -> Column:
    if given is not None:
        return sample.named(given, setting)
    if found := next(filter(None, map(sample.find, names)), None):
        return found
    raise InputError(
        f"{sample.location}: a preference pair needs a column {names[0]!r}, but the columns are "
        f"{sample.listed()}. Name the two replies with --answer-column and --rejected-column."
    )


def _read_side(column: Column, location: str, record: Record) -> Side:
    value = value_at(record, column)
    if isinstance(value, str):
        turns = messages_in_text(value, location)
        with suppress(InputError):  # A table's cell may hold one message, as in ShareGPT's layout.
            turns = turns or messages_in_text(f"[{value}]", location)
        value = turns if any(map(role_of, turns or ())) else value
    if value and isinstance(value, dict | list):
        return read_messages([value] if isinstance(value, dict) else value, location, with_weights=True)
    if type(value) in (str, int, float):
        return str(value)
    raise InputError(f"{location}: column {shown(column)} holds no reply. Fill it in, or remove the row.")


def _as_reply(side: Side) -> list[Message]:
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """A space before the first difference goes with the replies, as a word's token has it."""
    prompt = chosen[: common_length(chosen, rejected)].removesuffix(" ")
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def _whole(asked: list[Message], side: list[Message], location: str) -> list[Message]:
    if all(turn in side for turn in asked):
        return side
    if asked[-1]["role"] == "user" and side[0]["role"] != "assistant":
        raise InputError(
            f"{location}: a side holds a whole conversation, but not this row's prompt. Drop the prompt's "
            "column or template, or keep only the reply in each side."
        )
    return asked + side


def _split_turns(
    prompt: Side, chosen: list[Message], rejected: list[Message], location: str
) -> tuple[Side, list[Message], list[Message]]:
    """The turns that both sides begin with belong to the prompt, which they may repeat."""
    if prompt and chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return prompt, chosen, rejected
    asked = as_list(prompt) if prompt else []
    chosen, rejected = (_whole(asked, side, location) for side in (chosen, rejected))
    starts = [
        place
        for place, turns in enumerate(zip(chosen, rejected, strict=False))
        if all(turn["role"] == "assistant" for turn in turns)
        and (not place or chosen[place - 1]["role"] != "assistant")
        and chosen[:place] == rejected[:place]
    ]
    if starts:
        prompt, chosen, rejected = chosen[: starts[-1]], chosen[starts[-1] :], rejected[starts[-1] :]
    # After an equal reply, they may have gone on to different questions.
    if not starts or (chosen[0] == rejected[0] and "user" in map(role_of, chosen + rejected)):
        raise InputError(
            f"{location}: the two sides differ before the assistant replies, so they answer different "
            "prompts. Give both the same turns up to a reply, or remove the row."
        )
    return prompt, chosen, rejected
