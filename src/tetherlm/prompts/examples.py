"""The columns of supervised examples, which have every shape that prompts have."""

from collections.abc import Sequence

from tetherlm.errors import InputError
from tetherlm.prompts.columns import Columns, final_reply
from tetherlm.prompts.lookup import MISSING, as_text, name_of, shown, value_at
from tetherlm.readers.messages import Message, messages_in_text, read_messages, role_of
from tetherlm.readers.names import ANSWER_NAMES, REPLY_NAMES, fold
from tetherlm.readers.records import Record
from tetherlm.settings import ColumnOptions


class ExampleColumns(Columns):
    """`split` gives the answer as text or messages, or as None if the prompt itself holds what is learned."""

    # A written-out reply teaches more than a final answer does.
    answer_names = (REPLY_NAMES, ("solution",), *ANSWER_NAMES)
    noun, learns_answer = "examples", True

    def __init__(
        self, located: Sequence[tuple[str, Record]], options: ColumnOptions, may_be_empty: bool
    ) -> None:
        self._answer_is_named = options.answer_column is not None
        super().__init__(located, options, may_be_empty)

    def describe(self, has_answers: bool) -> str:
        where = "the template" if self._template else f"column {shown(self._prompt)}"
        if self._answer and (self._continues_reply or self._answer_is_named or not self._replies):
            return f"{super().describe(True)}, which is what is learned"
        return f"{'every assistant turn in' if self._replies else 'all of'} {where} is learned"

    def split(self, location: str, record: Record) -> tuple[str | list[Message], Record]:
        prompt, columns = super().split(location, record)
        whole = self._whole_prompt(location, record)
        given = value_at(record, self._answer) if self._answer else None
        has_answer = given is not None and given is not MISSING
        ignores_answer = final_reply(whole) and not (self._continues_reply or self._answer_is_named)
        kept = {"tools": columns.get("tools")}
        if has_answer and not ignores_answer:
            return prompt, kept | {"answer": self._reply(given, location, record)}
        if isinstance(whole, list):
            _refuse_unweighted_turns(location, value_at(record, self._prompt))
            has_lesson = any(turn["role"] == "assistant" for turn in whole[1:])
        else:
            has_lesson = not self._answer and bool(self._template or fold(name_of(self._prompt)) == "text")
        if not has_lesson:
            raise InputError(
                f"{location}: there is nothing to learn: no answer, and no assistant turn after a prompt. "
                "Name the answer with --answer-column, or to learn all of a column, pass "
                "--prompt-template '{COLUMN}'."
            )
        return whole, kept | {"answer": None}

    def _reply(self, given: object, location: str, record: Record) -> str | list[Message]:
        turns = messages_in_text(given, location) if isinstance(given, str) else given
        if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
            messages = read_messages(turns, location)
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


def _refuse_unweighted_turns(location: str, turns: object) -> None:
    """In OpenAI's format, a weight of 0 marks a reply that must not be learned."""
    if isinstance(turns, list) and any(
        role_of(turn) == "assistant" and turn.get("weight") == 0 for turn in turns
    ):
        raise InputError(
            f"{location}: an assistant turn has the weight 0, but every assistant turn would be learned. "
            "To learn only the last reply, put it in a column 'completion' and the rest in 'prompt'."
        )
