"""The columns of supervised examples, which have every shape that prompts have."""

from collections.abc import Sequence

from tetherlm.errors import InputError
from tetherlm.prompts.columns import Columns, final_reply
from tetherlm.prompts.lookup import MISSING, Column, as_text, name_of, shown, value_at
from tetherlm.readers.messages import Message, as_list, messages_in_text, parse_json, read_messages, truth_of
from tetherlm.readers.names import ANSWER_NAMES, CHAT_COLUMN_NAMES, REPLY_NAMES, TOOLS_NAMES, fold
from tetherlm.readers.records import Record
from tetherlm.settings import ColumnOptions
from tetherlm.text import excerpt

_CONVERSATIONS = ("messages", "conversations", "conversation")


class ExampleColumns(Columns):
    """`split` gives the answer as text or messages, or as None if the prompt itself holds what is learned."""

    # A written-out reply teaches more than a final answer does.
    answer_names = (REPLY_NAMES, ("solution",), *ANSWER_NAMES)
    noun, learns_answer = "examples", True

    def __init__(
        self, located: Sequence[tuple[str, Record]], options: ColumnOptions, may_be_empty: bool
    ) -> None:
        self._answer_is_named = options.answer_column is not None
        names = {fold(name) for _, record in located for name in record}
        is_named = options.answer_column or options.prompt_column or options.prompt_template
        if (
            {"chosen", "rejected"} <= names
            and not is_named
            and names.isdisjoint([*_CONVERSATIONS, *REPLY_NAMES])
        ):
            raise InputError(
                f"{located[0][0]}: the columns 'chosen' and 'rejected' are a preference pair. Train on both "
                "with `tetherlm dpo`. To learn only the chosen replies, pass --answer-column chosen, or "
                "--prompt-column chosen if it holds whole conversations."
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

    def _are_verdicts(self, labels: set[str]) -> bool:
        """One stray value must not let the bad replies in. Numbers above 1 are classes."""
        has_classes = any(label.isdecimal() and truth_of(label) is None for label in labels)
        return not has_classes and (not labels or any(truth_of(label) is not None for label in labels))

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
            if calls and isinstance(calls, list):
                return [{"role": "assistant", "content": "", "tool_calls": given}]
        turns = messages_in_text(given, location) if isinstance(given, str) else given
        if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
            messages, asked = read_messages(turns, location, with_weights=True), as_list(prompt)
            # Some data sets repeat the prompt at the start of the answer.
            messages = messages[len(asked) :] if messages[: len(asked)] == asked else messages
            if any(turn["role"] == "assistant" for turn in messages):
                return messages
        if (
            isinstance(given, list | dict | bool)
            or not as_text(given, self._answer, location, record).strip()
        ):
            raise InputError(
                f"{location}: column {shown(self._answer)} holds no text or assistant turn to learn. Fill it "
                "in, or choose another with --answer-column."
            )
        return str(given)
