"""Which columns of a record are the prompt and the answer, and what they hold."""

import logging
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tetherlm.errors import InputError
from tetherlm.prompts.lookup import MISSING, Column, Sample, as_text, dotted, name_of, shown, value_at
from tetherlm.prompts.template import PromptTemplate, names_in
from tetherlm.prompts.unseen import Row, unseen_text
from tetherlm.readers.messages import Message, messages_in_text, read_messages, truth_of
from tetherlm.readers.names import ANSWER_NAMES, CHOSEN_NAMES, PROMPT_NAMES, REPLY_NAMES, fold
from tetherlm.readers.records import Record
from tetherlm.settings import ColumnOptions, PairColumnOptions, flag
from tetherlm.text import excerpt, listed, shorten

logger = logging.getLogger(__name__)

_ALPACA_INPUTS = ("input", "context")


def named_columns(options: ColumnOptions) -> list[str]:
    """The columns that the settings name."""
    names = [options.prompt_column, options.answer_column, *names_in(options.prompt_template or "")]
    if isinstance(options, PairColumnOptions):
        names += [options.rejected_column, *CHOSEN_NAMES]
    return [dotted(name) for name in names if name]


class Columns:
    """The choice of columns, made once from the first records and then applied to each."""

    answer_names: Sequence[Sequence[str]] = ANSWER_NAMES
    noun, learns_answer = "prompts", False
    # Says which rows `leaves_out` finds.
    left_out = ""
    # Beside the answer, the columns that the model is shown as replies.
    _other_answers: Sequence[Column] = ()

    def __init__(
        self, located: Sequence[tuple[str, Record]], options: ColumnOptions, may_be_empty: bool = False
    ) -> None:
        self._may_be_empty = may_be_empty
        self._sample = sample = Sample(located)
        self._template: PromptTemplate | None = None
        self._prompt: Column = ()
        self._input: Column = ()
        # Columns that were passed over because they equal the chosen one, each with that one and its role.
        self._copies: dict[Column, tuple[Column, str]] = {}
        answer = () if options.answer_column is None else sample.named(options.answer_column, "answer_column")
        if options.prompt_template is not None:
            if options.prompt_column is not None:
                raise InputError("prompt_template and prompt_column both say what the prompt is. Keep one.")
            self._template = PromptTemplate(options.prompt_template, sample)
        elif options.prompt_column is not None:
            self._prompt = sample.named(options.prompt_column, "prompt_column")
        else:
            self._prompt, self._input = self._usual_prompt(answer)
        self._replies = [reply for row in located if (reply := final_reply(self._whole_prompt(*row)))]
        self._label = self._find_label(answer)
        self._answer = answer or self._usual_answer()
        # As in TRL, a `prompt` may end in the start of the reply. A conversation ends in a whole one.
        self._continues_reply = fold(name_of(self._prompt[-1:])) == "prompt"
        self._own_key = self._prompt[0] if len(self._prompt) == 1 else None
        self._filled: set[str] = set()
        self._warned: set[Column] = set()
        self.look_for_unseen_text(located)

    def look_for_unseen_text(self, located: Sequence[tuple[str, Record]]) -> None:
        """Only in a batch that is the first to fill some column, since looking is slow."""
        filled = {name for _, record in located for name, value in record.items() if value}
        # An environment is given every column, and decides what the model sees.
        for_environment = self._may_be_empty and not self.learns_answer
        if not (filled <= self._filled or self._template or for_environment):
            self._filled |= filled
            self._warn_of_unseen_text(located)

    def describe(self, has_answers: bool) -> str:
        if not self._answer:
            answer = "the answer is the final assistant turn" if has_answers else "there is no answer column"
            return f"the prompt is {self._describe_prompt()}; {answer}"
        return f"the prompt is {self._describe_prompt()}; the answer is column {shown(self._answer)}"

    def leaves_out(self, location: str, record: Record) -> bool:
        """Whether the record has nothing to teach."""
        return False

    def is_rejected(self, record: Record) -> bool:
        """Whether its label says that the record's reply is a bad one."""
        return bool(self._label) and truth_of(value_at(record, self._label)) is False

    def split(self, location: str, record: Record) -> tuple[str | list[Message], Record]:
        """The record's prompt, and its other columns with "answer" among them if it has one."""
        self._refuse_unequal_copies(location, record)
        columns = {name.strip(): value for name, value in record.items() if name != self._own_key}
        prompt, answer = self._whole_prompt(location, record), None
        if isinstance(prompt, list):
            reply = final_reply(prompt)
            asking = prompt[:-1] if reply else prompt
            if reply and not self._continues_reply:
                prompt, answer = asking, reply["content"]
                if reply.get("tool_calls"):
                    columns.setdefault("tool_calls", reply["tool_calls"])
            spoken = [turn for turn in asking if turn["role"] != "system"] or asking
            empty = not any(turn["content"].strip() for turn in spoken)
        else:
            empty = not prompt.strip()
        if empty and not self._may_be_empty:
            raise InputError(f"{location}: the prompt is empty. Fill it in, or remove the row.")
        if self.is_rejected(record):
            answer = None
        if self._answer:
            is_reply = fold(name_of(self._answer)) in REPLY_NAMES
            given = None if is_reply and self.is_rejected(record) else value_at(record, self._answer)
            columns["answer"] = answer if given is None or given is MISSING else given
        elif answer is not None:
            columns.setdefault("answer", answer)
        return prompt, columns

    def _describe_prompt(self) -> str:
        prompt = "column " + " and ".join(map(shown, filter(None, [self._prompt, self._input])))
        if self._template:
            prompt = f"the template {excerpt(self._template.text)}"
        elif not self._prompt:
            prompt = "the environment's"
        if self._replies and self._continues_reply:
            prompt += ", whose final assistant turn the model continues"
        elif self._replies and self._answer:
            prompt += " without its final assistant turn"
        return prompt

    def _whole_prompt(self, location: str, record: Record) -> str | list[Message]:
        if self._template:
            return self._template.fill(location, record)
        value = value_at(record, self._prompt) if self._prompt else ""
        if isinstance(value, list):
            return self._conversation(value, location)
        text = as_text(value, self._prompt, location, record)
        if self._input and (extra := value_at(record, self._input)) is not MISSING:
            extra = as_text(extra, self._input, location, record)
            return f"{text}\n{extra}" if text.strip() and extra.strip() else text or extra
        turns = messages_in_text(text, location) if "[" in text else None
        return self._conversation(turns, location) if isinstance(turns, list) and turns else text

    def _conversation(self, turns: list[Any], location: str) -> list[Message]:
        if not turns or not all(isinstance(turn, str) for turn in turns):
            return read_messages(turns, location, with_weights=self.learns_answer)
        if len(turns) == 1:
            return [{"role": "user", "content": turns[0]}]
        first, second = (name_of((*self._prompt, index)) for index in (0, 1))
        raise InputError(
            f"{location}: column {shown(self._prompt)} is a list of {len(turns)} strings, which does not say "
            f"who speaks. Take one with --prompt-column '{first}', join them with --prompt-template "
            f'\'{{{first}}}\\n{{{second}}}\', or write each as {{"role": "user", "content": "..."}}.'
        )

    def _usual_prompt(self, answer: Column) -> tuple[Column, Column]:
        """The prompt's column, and in Alpaca's layout the input that goes with the instruction."""
        prompt = self._usual(PROMPT_NAMES, "prompt", taken=[answer])
        if not prompt and self._may_be_empty:
            return (), ()
        if not prompt:
            raise InputError(
                f"{self._sample.location}: no column has a usual name for a prompt, such as 'prompt' or "
                f"'question'. The columns are {self._sample.listed()}. Choose one with --prompt-column."
            )
        inputs = (
            self._called(_ALPACA_INPUTS, taken=[answer]) if fold(name_of(prompt)) == "instruction" else []
        )
        return prompt, inputs[0] if inputs else ()

    @property
    def _in_template(self) -> Collection[Column]:
        return self._template.fields.values() if self._template else ()

    def _find_label(self, answer: Column) -> Column:
        """A `label` that judges the reply beside it, as in KTO's data."""
        taken = [self._prompt, *self._in_template]
        if not (self._replies or self._called(REPLY_NAMES, taken) or (self.learns_answer and answer)):
            return ()
        labels = self._called(["label"], [self._prompt, answer])
        return next((label for label in labels if self._is_verdict(label, answer)), ())

    def _is_verdict(self, label: Column, answer: Column) -> bool:
        """To a reward, 0 and 1 are more likely two classes."""
        labels = {str(value).lower() for value in self._sample.values(label)} - {"none", ""}
        return bool(labels) and labels <= {"true", "false"}

    def _usual_answer(self) -> Column:
        # What a template shows cannot also be the reply to learn: that would teach copying.
        taken = [self._prompt, self._label, *(self._in_template if self.learns_answer else ())]
        return self._usual(self.answer_names, "answer", taken)

    def _usual(self, groups: Iterable[Sequence[str]], role: str, taken: Collection[Column]) -> Column:
        for names in groups:
            if not (found := self._called(names, taken)):
                continue
            # By name, so that the choice does not depend on the order in which the columns were saved.
            chosen, *others = sorted(found, key=name_of)
            if any(self._sample.values(other) != self._sample.values(chosen) for other in others):
                raise InputError(
                    f"{self._sample.location}: the {role} could be {' or '.join(map(shown, found))}. "
                    f"The columns are {self._sample.listed()}. Choose one with {flag(f'{role}_column')}."
                )
            self._copies |= dict.fromkeys(others, (chosen, role))
            return chosen
        return ()

    def _called(self, names: Sequence[str], taken: Collection[Column]) -> list[Column]:
        columns = self._sample.columns.items()
        return [column for column, name in columns if fold(name) in names and column not in taken]

    def _refuse_unequal_copies(self, location: str, record: Record) -> None:
        for copy, (chosen, role) in self._copies.items():
            if value_at(record, copy) not in (MISSING, None, value_at(record, chosen)):
                raise InputError(
                    f"{location}: {shown(chosen)} and {shown(copy)} are equal in the first rows but differ "
                    f"here, so the {role} could be either. Choose one with {flag(f'{role}_column')}."
                )

    def _warn_of_unseen_text(self, located: Sequence[tuple[str, Record]]) -> None:
        rows, is_chat = [], False
        for location, record in located:
            if self.leaves_out(location, record):
                continue
            prompt, columns = self.split(location, record)
            if isinstance(prompt, list):
                prompt, is_chat = "\n".join(turn["content"] for turn in prompt), True
            rows.append(Row(location, record, prompt, str(columns.get("answer") or "").strip()))
        seen = [column for column in (self._prompt, self._input) if column]
        unseen = unseen_text(rows, used=[*seen, *filter(None, [self._answer]), *self._other_answers])
        if unseen.keys() <= self._warned:
            return
        self._warned |= unseen.keys()
        fields = self._in_order([*seen, *(field for fields in unseen.values() for field in fields)])
        template = "\\n".join(f"{{{name_of(field)}}}" for field in fields)
        logger.warning(
            "The model will not see column %s. If that text is part of the problem, %s.",
            listed([name_of(column) for column in unseen], 8),
            "add it to the messages"
            if is_chat
            else f"pass --prompt-template {shlex.quote(shorten(template, 500))}",
        )

    def _in_order(self, fields: list[Column]) -> list[Column]:
        """As the records have them, so that a story comes before its question."""
        places = {column: place for place, column in enumerate(self._sample.columns)}
        return sorted(fields, key=lambda field: [places.get(field[: n + 1], 0) for n in range(len(field))])


def final_reply(prompt: str | list[Message]) -> Message | None:
    return prompt[-1] if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant" else None
