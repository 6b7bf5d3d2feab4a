"""The columns of supervised examples, which have every shape that prompts have."""

from collections import Counter
from collections.abc import Sequence

from tetherlm.errors import InputError
from tetherlm.prompts.columns import Columns, final_reply
from tetherlm.prompts.lookup import MISSING, Column, name_of, shown, value_at
from tetherlm.readers.messages import Message, as_list, messages_in_text, parse_json, role_of, truth_of
from tetherlm.readers.names import (
    ANSWER_NAMES,
    ANY_ANSWER_NAME,
    CHAT_COLUMN_NAMES,
    REPLY_NAMES,
    TOOLS_NAMES,
    fold,
)
from tetherlm.readers.records import Record
from tetherlm.settings import ColumnOptions
from tetherlm.text import excerpt

_CONVERSATIONS = ("messages", "conversations", "conversation")
_ROWS_TO_A_CLASS = 5


class ExampleColumns(Columns):
    """`split` gives the answer as text or messages, or as None if the prompt itself holds what is learned."""

    # A written-out reply teaches more than a final answer does.
    answer_names = (REPLY_NAMES, ("solution",), *ANSWER_NAMES)
    noun, learns_answer = "examples", True
    left_out = "labelled as bad (if `label` is a class, rename it)"

    def __init__(
        self, located: Sequence[tuple[str, Record]], options: ColumnOptions, may_be_empty: bool
    ) -> None:
        self._answer_is_named = options.answer_column is not None
        names = {fold(name) for _, record in located for name in record}
        is_named = options.answer_column or options.prompt_column or options.prompt_template
        is_pair = {"chosen", "rejected"} <= names and names.isdisjoint(ANY_ANSWER_NAME - {"label"})
        if is_pair and not is_named and not _has_whole_conversation(*located[0]):
            raise InputError(
                f"{located[0][0]}: the columns 'chosen' and 'rejected' are a preference pair, which is data "
                "for `tetherlm dpo`, not for sft. To learn only the chosen replies, "
                "pass --answer-column chosen, or --prompt-column chosen if it holds whole conversations."
            )
        if {"parent_id", "role"} <= names:
            raise InputError(
                f"{located[0][0]}: each row is one message of a tree, linked by 'parent_id'. Write each "
                "branch as a row with a list of 'messages'."
            )
        super().__init__(located, options, may_be_empty)

    def describe(self, has_answers: bool) -> str:
        where = "the template" if self._template else f"column {shown(self._prompt)}"
        if self._answer and (self._continues_reply or self._answer_is_named or not self._replies):
            return f"{super().describe(True)}, which is what is learned"
        return f"{'every assistant turn in' if self._replies else 'all of'} {where} is learned"

    def leaves_out(self, location: str, record: Record) -> bool:
        return self.is_rejected(record)

    def split(self, location: str, record: Record) -> tuple[str | list[Message], Record]:
        label = value_at(record, self._label) if self._label else None
        if label not in (None, MISSING, "") and truth_of(label) is None:
            raise InputError(
                f"{location}: the label is {excerpt(label)}, but other rows' say whether the reply is good. "
                "Write 0 or 1, or rename the column if it means something else."
            )
        prompt, columns = super().split(location, record)
        whole = self._whole_prompt(location, record)
        given = value_at(record, self._answer) if self._answer else None
        has_answer = given is not None and given is not MISSING
        ignores_answer = final_reply(whole) and not (self._continues_reply or self._answer_is_named)
        kept = {name: value for name, value in columns.items() if fold(name) in CHAT_COLUMN_NAMES}
        if has_answer and not ignores_answer:
            return prompt, kept | {"answer": self._reply(given, prompt, location, record)}
        if isinstance(whole, list):
            has_reply = any(turn["role"] == "assistant" for turn in whole[1:])
        else:
            has_reply = not self._answer and bool(self._template or fold(name_of(self._prompt)) == "text")
        if not has_reply:
            raise InputError(
                f"{location}: there is nothing to learn: no answer, and no assistant turn after a prompt. "
                "Name the answer with --answer-column, or to learn all of a column, pass "
                "--prompt-template '{COLUMN}'."
            )
        return whole, kept | {"answer": None}

    def _is_verdict(self, label: Column, answer: Column) -> bool:
        """One stray value must not let the bad replies in. Numbers are classes if the replies name them."""
        labels = [str(value) for value in self._sample.values(label)]
        if any(text.isdecimal() and truth_of(text) is None for text in labels):
            return False
        replies = [reply["content"] for reply in self._replies]
        if columns := [answer] if answer else self._called(REPLY_NAMES, ()):
            replies = list(map(str, self._sample.values(columns[0])))
        rows = Counter(zip(labels, replies, strict=False))
        is_one_to_one = set(labels) == {"0", "1"} and len(rows) == len(set(replies)) == 2
        if is_one_to_one and min(rows.values()) >= _ROWS_TO_A_CLASS:
            return False
        given = set(labels) - {"None", ""}
        return not given or any(truth_of(text) is not None for text in given)

    def _usual_prompt(self, answer: Column) -> tuple[Column, Column]:
        """With no answer anywhere, a conversation is preferred to a `prompt` that only repeats its start."""
        has_answer = answer or any(self._called(names, ()) for names in self.answer_names)
        conversation = () if has_answer else self._usual([_CONVERSATIONS], "prompt", taken=())
        return (conversation, ()) if conversation else super()._usual_prompt(answer)

    def _reply(
        self, given: object, prompt: str | list[Message], location: str, record: Record
    ) -> str | list[Message]:
        if fold(name_of(self._answer)) == "answers" and any(fold(name) in TOOLS_NAMES for name in record):
            calls = parse_json(given, location)  # In xLAM's layout the answers are calls.
            if calls == []:
                given = ""
            elif isinstance(calls, list) and isinstance(calls[0], dict):
                return [{"role": "assistant", "content": "", "tool_calls": given}]
        turns = messages_in_text(given, location) if isinstance(given, str) else given
        if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
            messages, asked = self._conversation(turns, location), as_list(prompt)
            # Some data sets repeat the prompt at the start of the answer.
            messages = messages[len(asked) :] if messages[: len(asked)] == asked else messages
            if any(turn["role"] == "assistant" for turn in messages):
                return messages
        if isinstance(given, list | dict | bool) or not str(given).strip():
            raise InputError(
                f"{location}: column {shown(self._answer)} holds no text or assistant turn to learn. Fill it "
                "in, or choose another with --answer-column."
            )
        return str(given)


def _has_whole_conversation(location: str, record: Record) -> bool:
    """One that ends with a reply, and so is more than the prompt of a preference pair."""
    for value in (value for name, value in record.items() if fold(name) in _CONVERSATIONS):
        turns = messages_in_text(value, location) if isinstance(value, str) else value
        if isinstance(turns, list) and turns and role_of(turns[-1]) == "assistant":
            return True
    return False
