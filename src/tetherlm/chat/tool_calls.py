"""Reads tool calls in a model's own syntax, which is worked out from how its template writes a trial call."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tetherlm.chat.messages import Message, Schemas
from tetherlm.chat.trials import CALL, KEY, NAME, NUMBER, NUMBER_KEY, VALUE
from tetherlm.chat.turns import MARKER
from tetherlm.ops.tree import common_length

# What reading a model's text may raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, MemoryError)
_NAME = r"[\w./-]+"
_TRIAL_ID = r"call\d{5}"
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_JSON = json.JSONDecoder(strict=False)
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}

# Reads the call that starts at a place in a text, and says where it ends.
Reader = Callable[[str, int, Schemas], tuple[Message, int]]


class CallSyntax:
    """Making one raises one of `MALFORMED` if the trial call's syntax is none that can be read.

    Args:
        singles: Replies with one trial call, which differ in what precedes it. None has its end token.
        double: A reply with two trial calls. It is empty if the template takes only one.
    """

    def __init__(self, singles: list[str], double: str) -> None:
        self._read = _reader_for(singles[0])
        spans = [self._find(text, 0) for text in singles]
        leads = [text[:start] for text, (start, _) in zip(singles, spans, strict=True)]
        shared = min(common_length(leads[0][::-1], lead[::-1]) for lead in leads)
        opening, closing = leads[0][len(leads[0]) - shared :], singles[0][spans[0][1] :]
        if any(re.search("<[^<>]*$", lead.removesuffix(opening)) for lead in leads):
            opening = opening.partition(">")[2]  # Two markers may end alike.
        if opening.strip():
            self._opening = re.compile(_loose(opening).removeprefix(r"\s*"))
            self._closing = re.compile(_loose(closing))
        else:  # With no marker, a call is told from text by its first key, and by ending the reply.
            first_key = _expect(re.compile(r'\{\s*("\w+")'), singles[0], spans[0][0])[1]
            self._opening = re.compile(rf"(?=\{{\s*{first_key})")
            self._closing = re.compile(rf"{_loose(closing)}\Z")
        # Where the model writes an id, the result must repeat it.
        before_id = re.search(rf"(?s)(.{{1,8}}){_TRIAL_ID}", singles[0])
        self._id = re.compile(rf"{_loose(before_id[1])}({_NAME})" if before_id else "(?!)")
        self._between = re.compile("(?!)")
        if double:
            end = self._find(double, 0)[1]
            between = double[end : self._find(double, end)[0]]
            self._between = re.compile(_loose(between) + f"(?={_NAME}|{{)")

    def extract(self, text: str, tools: Schemas) -> tuple[str, list[Message]]:
        """The text around the calls, and the calls. A broken one raises one of `MALFORMED`."""
        around, calls, place = "", [], 0
        while found := self._opening.search(text, place):
            around += text[place : found.start()]
            while found:
                call, place = self._read(text, found.end(), tools)
                calls.append(call)
                found = self._between.match(text, place)
            place = _expect(self._closing, text, place).end()
        if len(ids := self._id.findall(text)) == len(calls):
            calls = [call | {"id": id_} for call, id_ in zip(calls, ids, strict=True)]
        return around + text[place:], calls

    def _find(self, text: str, after: int) -> tuple[int, int]:
        """Where the next trial call starts and ends."""
        for start in reversed(range(after, text.index(KEY, after))):
            with suppress(*MALFORMED):
                call, end = self._read(text, start, ())
                if call["function"] == CALL:
                    return start, end
        raise ValueError("The trial call does not read back.")


def _reader_for(sample: str) -> Reader:
    if member := re.search(rf'"(\w+)":\s*\{{\s*"{KEY}"', sample):
        named = re.search(rf'"(\w+)":\s*"{NAME}"', sample)
        if named:
            return lambda text, place, _: _json_call(text, place, named[1], member[1])
    before, _, after = sample.partition(KEY)
    gap, (assigns, _, rest) = before.rpartition(NAME)[2], after.partition(VALUE)
    if gap.rstrip('"').rstrip().endswith("{") and gap.endswith('"'):
        return _named(r"[^{]{0,80}(?=\{)", lambda text, place, _: _JSON.raw_decode(text, place))
    if gap == "(":
        return _named(r"(?=\()", lambda text, place, _: _python_arguments(text, place))
    if gap == "{":
        return _named(r"(?=\{)", lambda text, place, _: _bare_keys(text, place, assigns.removeprefix(":")))
    between, _, last = rest.partition(NUMBER_KEY)
    closing = _expect(re.compile(rf"\s*(?:{MARKER.pattern})"), between, 0)[0]
    opening = between.removeprefix(closing)
    # Some templates mark a value's type in its tag. Spaces in a value count, but for the template's own.
    tags = "|".join(_loose(tag).removesuffix(r"\s*") for tag in (assigns, last.partition(str(NUMBER))[0]))
    space = f"(?:{re.escape(closing[: -len(closing.lstrip())])})?"
    pair = rf"{_loose(opening)}([^<>\n]+?)(?:{tags}){space}(.*?){space}{re.escape(closing.lstrip())}"
    return _named(_loose(gap.strip().removesuffix(opening.strip())), _tagged(re.compile(pair, re.DOTALL)))


def _json_call(text: str, place: int, name_key: str, arguments_key: str) -> tuple[Message, int]:
    fields, end = _JSON.raw_decode(text, place)
    return _call(fields[name_key], fields.get(arguments_key) or {}), end


def _named(gap: str, read_arguments: Callable[[str, int, Any], tuple[Any, int]]) -> Reader:
    """For a call that starts with its name. `read_arguments` also gets the parameters' schemas."""
    pattern = re.compile(f"({_NAME}){gap}")

    def read(text: str, place: int, tools: Schemas) -> tuple[Message, int]:
        found = _expect(pattern, text, place)
        schemas = [tool["function"] for tool in tools if tool["function"]["name"] == found[1]]
        properties = schemas[0].get("parameters", {}).get("properties", {}) if schemas else {}
        arguments, end = read_arguments(text, found.end(), properties)
        return _call(found[1], arguments), end

    return read


def _python_arguments(text: str, place: int) -> tuple[dict[str | None, Any], int]:
    """(a="x", b=[1])"""
    end = _bracket_end(text, place, _QUOTED)
    call = ast.parse(f"f{_as_python(text[place:end])}", mode="eval").body
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("An argument has no name.")
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}, end


def _bare_keys(text: str, place: int, quote: str) -> tuple[Any, int]:
    """{a:QxQ,b:[1]}, where Q is the template's own quotation mark."""
    string = f"{re.escape(quote)}(.*?){re.escape(quote)}"
    end = _bracket_end(text, place, string)
    quoted = re.sub(
        rf"(?s){string}|([\w.-]+)(?=\s*:)", lambda found: json.dumps(found[2] or found[1]), text[place:end]
    )
    return _literal(quoted), end


def _tagged(pair: re.Pattern[str]) -> Callable[[str, int, Any], tuple[Any, int]]:
    """<key>a</key><value>x</value>, in any tags. Only its schema tells a number from its text."""

    def read(text: str, place: int, properties: Any) -> tuple[Any, int]:
        arguments = {}
        while found := pair.match(text, place):
            (key, value), place = found.groups(), found.end()
            schema = properties.get(key, {})
            if "string" not in str([one.get("type") for one in (schema, *schema.get("anyOf", ()))]):
                with suppress(*MALFORMED):
                    value = _literal(value.strip())
            arguments[key] = value
        return arguments, place

    return read


def _literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return json.loads(json.dumps(ast.literal_eval(_as_python(text))))


def _as_python(text: str) -> str:
    """Models mix JSON's constants into Python's syntax, and leave line breaks in strings."""
    return re.sub(
        rf"(?s){_QUOTED}|\w+", lambda found: _CONSTANTS.get(found[0], found[0].replace("\n", "\\n")), text
    )


def _bracket_end(text: str, place: int, string: str) -> int:
    depth = 0
    for found in re.compile(rf"(?s){string}|[(){{}}]").finditer(text, place):
        depth += (found[0] in "({") - (found[0] in ")}")
        if not depth:
            return found.end()
    raise ValueError("A bracket is not closed.")


def _call(name: object, arguments: object) -> Message:
    if not isinstance(name, str) or not name.isprintable():
        raise ValueError("A call has no name.")
    return {"type": "function", "function": {"name": name, "arguments": json.loads(json.dumps(arguments))}}


def _loose(text: str) -> str:
    """A pattern for a piece of a trial, with any spaces, any tool's name and any call's id."""
    pattern = r"\s*".join(map(re.escape, ["", *text.split(), ""] if text.strip() else ["", ""]))
    return re.sub(f"{NAME}|{_TRIAL_ID}", lambda _: _NAME, pattern)


def _expect(pattern: re.Pattern[str], text: str, place: int) -> re.Match[str]:
    if not (found := pattern.match(text, place)):
        raise ValueError(f"The text does not go on with {pattern.pattern}.")
    return found
