"""The built-in rewards that compare a completion with its row's answer."""

import logging
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import cache
from importlib.util import find_spec
from typing import Generic, TypeVar

from tetherlm.errors import InputError, missing_extra
from tetherlm.rewards.boxes import last_box, marked_answer
from tetherlm.rewards.expressions import Verifier
from tetherlm.rewards.numbers import concluding_number, last_number, only_number
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog
from tetherlm.text import excerpt

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer", str, Decimal)

_DELIMITED = re.compile(r"(?<!\\)\$[^$]+\$|\\[(\[]")
_MARKUP = re.compile(r"</?\w{2,}>|####")
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox)\{[^{}]*\}")
# Letters beside an operator are a product, and a list of values may hold "and" or "or".
_WORD = re.compile(r"(?<![-+*/=] )(?<!\S)(?!(?:and|or|sin|cos|tan|log|ln|pi)\b)[^\W\d_]{2,}\b(?! ?[-+/^_(])")
_EXPONENT_FORM = re.compile(r"-?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")


class _MatchesAnswer(Reward, Generic[Answer]):
    """1 if the completion gives the row's answer, else 0."""

    needs: str

    @abstractmethod
    def read_answer(self, text: str) -> Answer | None:
        """None if the answer cannot be used."""

    @abstractmethod
    def matches(self, reply: str, answer: Answer) -> bool: ...

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        matches = cache(self.matches)  # A group's completions are often equal.
        rows = zip(batch.replies(), batch.columns, batch.locations, strict=True)
        return [float(matches(reply, self._answer(row, at))) for reply, row, at in rows]

    def check_columns(self, names: Collection[str]) -> None:
        if "answer" not in names:
            raise InputError(
                f"The reward {self.label!r} compares with an answer, but the prompts have no answer column "
                f"(columns: {excerpt(sorted(names))}). Name it with --answer-column."
            )

    def check_row(self, columns: Mapping[str, object], location: str) -> None:
        self._answer(columns, location)

    def _answer(self, columns: Mapping[str, object], location: str) -> Answer:
        given = columns.get("answer")
        answer = self.read_answer(str(given)) if isinstance(given, str | int | float | Decimal) else None
        if answer is None:
            raise InputError(
                f"{location}: the answer is {excerpt(given)}, but the reward {self.label!r} needs "
                f"{self.needs}. Fix the row, or choose another column with --answer-column."
            )
        return answer


class Exact(_MatchesAnswer[str]):
    needs = "some text or a number"

    def read_answer(self, text: str) -> str | None:
        return text.strip() or None

    def matches(self, reply: str, answer: str) -> bool:
        return reply.strip() == answer


class Number(_MatchesAnswer[Decimal]):
    needs = (
        "a number, and only one. A comma that does not separate thousands is ambiguous, so write 3,5 as 3.5. "
        "For expressions, pairs and lists, use the reward 'math'"
    )

    def read_answer(self, text: str) -> Decimal | None:
        marked = marked_answer(text)
        number = concluding_number(text) if marked is None else only_number(marked)
        return number if number is not None and number.is_finite() else None

    def matches(self, reply: str, answer: Decimal) -> bool:
        boxed = last_box(reply)
        return answer == (last_number(reply) if boxed is None else only_number(boxed))


class Math(_MatchesAnswer[str]):
    needs = "an expression, or a worked solution that has one in \\boxed{}"

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise missing_extra("The reward 'math'", "math")
        super().__init__("math", "math")
        self._verifier = Verifier()
        self._given_up = 0

    def read_answer(self, text: str) -> str | None:
        marked = marked_answer(text)
        answer = (text if marked is None else marked).strip()
        if answer.lower() in ("", "nan"):  # pandas gives NaN for a missing value.
            return None
        if _EXPONENT_FORM.fullmatch(answer):  # As Python writes 0.00001. In LaTeX its e would be Euler's.
            return _boxed(format(Decimal(answer), "f"))
        is_sentence = _has_words(answer) and (
            _DELIMITED.search(answer) or (re.search(r"\d", answer) and "\\" not in answer)
        )
        if last_box(text) or not is_sentence:
            return _boxed(answer)
        # A sentence in which math-verify finds no expression would match no completion.
        return answer if self._verifier.equal(answer, answer) else None

    def matches(self, reply: str, answer: str) -> bool:
        reply = _final_expression(reply)
        equal = self._verifier.equal(answer, reply)
        if equal is None:
            self._given_up += 1
            if self._given_up.bit_count() == 1:
                logger.warning(
                    f"The reward 'math' gave up comparing {excerpt(reply)} with {excerpt(answer)}, so the "
                    f"completion scores 0 ({self._given_up} so far)."
                )
        return bool(equal)


def _final_expression(reply: str) -> str:
    """The part of the reply for math-verify to search, which is all of it if none stands out."""
    if boxed := last_box(reply):
        return _boxed(boxed)
    reply = _MARKUP.sub("\n", reply).strip()
    last_line = reply.rpartition("\n")[2]
    # As running text, a bare 3\sqrt{2} would be read as 3, and a bare word not at all.
    is_bare = re.search(r"\d", last_line) and not (_has_words(last_line) or _DELIMITED.search(last_line))
    if is_bare or not (re.search(r"\d", reply) or _DELIMITED.search(reply)):
        return _boxed(last_line.strip().strip("*"))
    return reply


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_TEXT_COMMAND.sub("", text).replace("**", " ")))


def _boxed(expression: str) -> str:
    return f"\\boxed{{{expression.removesuffix('.')}}}"
