"""The built-in rewards that compare a completion with its row's answer."""

import logging
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cache
from importlib.util import find_spec
from typing import Generic, TypeVar

from tetherlm.errors import InputError, missing_extra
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
_SCIENTIFIC = re.compile(
    r"""(?<![\w.,/^}!])
    (?: (\d+\.?\d*|\.\d+) [eE] ([-+]?\d{1,3}) (?!\w|\.\d)
      | (\d+\.\d+) \ * \\(?:times|cdot) \ * 10\^ \{ ([-+]?\d{1,3}) \}
    )""",
    re.VERBOSE,
)
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = f"({'|'.join(_SCALES)})"
_SCALED = re.compile(
    rf"(?<![\w.,/^])([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?) ?(?:{_SCALE}\b|\\text\{{ ?{_SCALE}\}})",
    re.IGNORECASE | re.ASCII,
)
_LETTER_E = re.compile(r"(?<![A-Za-z])[eE](?![A-Za-z])")
# Within a longer expression, the e of 2e+1 is Euler's number.
_SUM_WITH_E = re.compile(r"(?<![\d.])\d+e[-+][1-9]")
_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\boxed +(?P<unbraced>-?\d+)|\\[\\{}]|[{}]")
# What stands between the boxes of one answer, as in "$\boxed{1}$ or $\boxed{2}$".
_JOINER = re.compile(r"(?:[ $]|\\[()]|\\text\{|\})*(?:,|,? ?(?:and|or))(?:[ $}]|\\[()])*")


class AnswerReward(Reward, Generic[Answer]):
    """Scores 1 if the completion gives the row's answer, and otherwise 0."""

    needs: str
    # If false, a row with no answer is left unscored.
    requires_answer = True
    _unanswered = 0

    @abstractmethod
    def read_answer(self, text: str) -> Answer | None:
        """Returns None if the answer cannot be used."""

    @abstractmethod
    def matches(self, reply: str, answer: Answer) -> bool: ...

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float | None]:
        matches = cache(self.matches)  # A group's completions are often equal.
        rows = zip(batch.replies(), map(self._answer, batch.columns, batch.locations), strict=True)
        return [None if answer is None else float(matches(reply, answer)) for reply, answer in rows]

    def check_columns(self, names: Collection[str]) -> None:
        if "answer" not in names:
            raise InputError(
                f"The reward {self.label!r} compares with an answer, but the prompts have no answer column "
                f"(columns: {excerpt(sorted(names))}). Name it with --answer-column."
            )
        if self._unanswered:
            logger.warning(
                f"The reward {self.label!r} leaves rows with no answer to the other rewards. "
                f"Such rows: {self._unanswered:,}."
            )
            self._unanswered = 0

    def check_row(self, columns: Mapping[str, object], location: str) -> None:
        if self._answer(columns, location) is None:
            self._unanswered += 1

    def _answer(self, columns: Mapping[str, object], location: str) -> Answer | None:
        given = columns.get("answer")
        # pandas gives NaN for a missing value, and a CSV file an empty cell.
        is_missing = given is None or given != given or not str(given).strip()
        if is_missing and not self.requires_answer:
            return None
        answer = self.read_answer(str(given)) if isinstance(given, str | int | float | Decimal) else None
        if answer is None:
            raise InputError(
                f"{location}: the answer is {excerpt(given)}, but the reward {self.label!r} needs "
                f"{self.needs}. Fix the row, or choose another column with --answer-column."
            )
        return answer


class Exact(AnswerReward[str]):
    needs = "some text or a number"

    def read_answer(self, text: str) -> str | None:
        return text.strip() or None

    def matches(self, reply: str, answer: str) -> bool:
        return reply.strip() == answer


class Number(AnswerReward[Decimal]):
    needs = (
        "a number, and only one. A comma that does not separate thousands is ambiguous, so write 3,5 as 3.5. "
        "For expressions, pairs and lists, use the reward 'math'"
    )

    def read_answer(self, text: str) -> Decimal | None:
        text = _with_scales_multiplied(text)
        marked = _marked_answer(text)
        number = concluding_number(text) if marked is None else only_number(marked)
        return number if number is not None and number.is_finite() else None

    def matches(self, reply: str, answer: Decimal) -> bool:
        """A question may ask for its answer in millions, so "5 million" stands for 5 as well."""
        for text in {reply, _with_scales_multiplied(reply)}:
            boxed = _last_box(text)
            if answer == (last_number(text) if boxed is None else only_number(boxed)):
                return True
        return False


class Math(AnswerReward[str]):
    needs = "an expression, or a worked solution that has one in \\boxed{}"

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise missing_extra("The reward 'math'", "math")
        super().__init__("math", "math")
        self._verifier = Verifier()
        self._given_up = 0

    def close(self) -> None:
        self._verifier.close()

    def read_answer(self, text: str) -> str | None:
        marked = _marked_answer(text)
        answer = (text if marked is None else marked).strip()
        if answer.lower() in ("", "nan"):  # pandas gives NaN for a missing value.
            return None
        if _SCIENTIFIC.fullmatch(answer.removeprefix("-")) or not _SUM_WITH_E.search(answer):
            answer = _without_exponents(answer)
        is_sentence = _has_words(answer) and (
            _DELIMITED.search(answer) or (re.search(r"\d", answer) and "\\" not in answer)
        )
        if _last_box(text) or not is_sentence:
            return _boxed(answer)
        # A sentence in which math-verify finds no expression would match no completion.
        return answer if self._verifier.equal(answer, answer) else None

    def matches(self, reply: str, answer: str) -> bool:
        reply = _final_expression(reply)
        if not _LETTER_E.search(answer):
            reply = _without_exponents(reply)
        equal = self._verifier.equal(answer, reply)
        if equal is None:
            self._given_up += 1
            if self._given_up.bit_count() == 1:
                logger.warning(
                    f"The reward 'math' gave up comparing {excerpt(reply)} with {excerpt(answer)}, so the "
                    f"completion scores 0 ({self._given_up} so far)."
                )
        return bool(equal)


def _with_scales_multiplied(text: str) -> str:
    def multiplied(match: re.Match[str]) -> str:
        return f"{Decimal(match[1]).scaleb(_SCALES[(match[2] or match[3]).lower()]):f}"

    return _SCALED.sub(multiplied, text)


def _final_expression(reply: str) -> str:
    """Returns the part of the reply for math-verify to search, which is all of it if none stands out."""
    if boxed := _last_box(reply):
        return _boxed(boxed)
    reply = _MARKUP.sub("\n", reply).strip()
    last_line = reply.rpartition("\n")[2]
    # As running text, a bare 3\sqrt{2} would be read as 3, and a bare word not at all.
    is_bare = re.search(r"\d", last_line) and not (_has_words(last_line) or _DELIMITED.search(last_line))
    if is_bare or not (re.search(r"\d", reply) or _DELIMITED.search(reply)):
        return _boxed(last_line.strip().strip("*"))
    return reply


def _without_exponents(text: str) -> str:
    """Writes 1e3 as 1000 and 1e-3 as 1/1000. math-verify takes the e for Euler's, and rounds decimals."""
    return _SCIENTIFIC.sub(lambda match: str(Fraction("e".join(filter(None, match.groups())))), text)


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_TEXT_COMMAND.sub("", text).replace("**", " ")))


def _boxed(expression: str) -> str:
    return f"\\boxed{{{expression.removesuffix('.')}}}"


def _last_box(text: str) -> str | None:
    """Returns the last closed box that is not empty. Boxes joined by "and", "or" or a comma are one list."""
    values: list[str] = []
    last_end = 0
    for start, end, value in _boxes(text):
        values = [*values, value] if _JOINER.fullmatch(text, last_end, start) else [value]
        last_end = end
    return ", ".join(dict.fromkeys(values)) or None


def _marked_answer(solution: str) -> str | None:
    """Returns what follows a worked solution's last `####`, or its last box, or None if it has neither."""
    _, hashes, ending = solution.rpartition("####")
    return _last_box(ending) or (ending if hashes else None)


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """Returns the start, end and content of each box, in the order in which they close."""
    boxes = []
    opened: list[re.Match[str]] = []
    for brace in _BRACES.finditer(text):
        if brace["unbraced"]:
            boxes.append((*brace.span(), brace["unbraced"]))
        elif brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            if opening["box"] and (value := text[opening.end() : brace.start()].strip()):
                boxes.append((opening.start(), brace.end(), value.replace("\\boxed", "")))
    return boxes
