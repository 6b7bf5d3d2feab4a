"""A run that 0.1 started reads its rows as 0.1 did, so that its data, fingerprint and order stay the same."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tetherlm.chat.format import ChatFormat
from tetherlm.errors import InputError
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.examples import ExampleColumns
from tetherlm.readers.messages import FIELDS, Message
from tetherlm.readers.names import fold
from tetherlm.readers.records import Record
from tetherlm.settings import ColumnOptions
from tetherlm.training.run import Run


def has_old_rows(run: Run) -> bool:
    """Whether 0.1 started the run, which then goes on saying so."""
    if is_old := bool((run.folder.record or {}).get("identity", {}).get("old_rows")):
        run.identity["old_rows"] = True
    return is_old


@contextmanager
def columns_for(run: Run, chat: ChatFormat, current: type[Columns]) -> Iterator[type[Columns]]:
    """The class that reads this run's rows. For a run of 0.1, `chat` is changed to match."""
    if not has_old_rows(run):
        yield current
        return
    chat.column_names, chat.checks_content = ["tools"] if chat.shows_tools else [], False
    try:
        yield _OldExampleColumns if current.learns_answer else _OldColumns
    except InputError as error:
        raise InputError(
            f"{error}\ntetherlm 0.1 started this run, and read a few kinds of row in another way. If the "
            f"data is unchanged, go on from its checkpoint: --model {run.folder.path}, and a new "
            "--output-dir."
        ) from error


class _OldColumns(Columns):
    _is_verdict = Columns._is_verdict  # Only true and false judged a reply, also in sft.

    def __init__(
        self, located: Sequence[tuple[str, Record]], options: ColumnOptions, may_be_empty: bool
    ) -> None:
        super().__init__(located, options, may_be_empty)
        self._continues_reply &= bool(self._answer)

    def is_rejected(self, record: Record) -> bool:
        return False

    def split(self, location: str, record: Record) -> tuple[str | list[Message], Record]:
        prompt, columns = super().split(location, record)
        kept = {"answer", *(["tools"] if self.learns_answer else map(str.strip, record))}
        return prompt, {name: value for name, value in columns.items() if name in kept}

    def _conversation(self, turns: list[Any], location: str) -> list[Message]:
        if all(isinstance(turn, dict) for turn in turns):
            turns = [{name: turn[name] for name in turn if fold(name) in FIELDS} for turn in turns]
        return super()._conversation(turns, location)


class _OldExampleColumns(_OldColumns, ExampleColumns):
    def _reply(
        self, given: object, prompt: str | list[Message], location: str, record: Record
    ) -> str | list[Message]:
        """An answer was read without regard to its prompt or its row's tools."""
        return super()._reply(given, [], location, {})
