"""Reads numbers as people and models write them. Part of an expression, such as the 2 of √2, is none."""

import re
import unicodedata
from decimal import Context, Decimal

_MINUS = re.escape("-\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}")
_THOUSANDS = r"(?:,\\!\ ?|\{,\}|,|\\[,;\ ]|[\ \u00a0\u2009\u202f])"
_DECIMAL = rf"""(?:
    (?: [1-9]\d{{0,2}} (?:{_THOUSANDS}\d{{3}})+ (?!\d) | [1-9]\d? (?:,\d\d){{1,8}} ,\d{{3}} (?!\d) | \d+ )
    (?:\.\d+)?
  | (?<![A-Za-z\d.]) \.\d+
)"""
_ARGUMENT = rf"(?: \d | \{{\ *-?{_DECIMAL}\ *\}} )"
_NUMBER = re.compile(
    rf"""
    # A dash that follows a word or a number is a hyphen or a subtraction, not a sign.
    (?: (?<![A-Za-z\d)%{_MINUS}]) (?P<minus>[{_MINUS}]) (?:\\[,!;])? (?:\\?[$£¥\u20a0-\u20c0]\ ?)? )?
    (?: (?: (?P<whole>\d+) (?: \ *(?=\\[dt]?frac) | \ +(?=\d+/\d) ) )?
        (?: \\[dt]?frac \ * (?P<latex_top>{_ARGUMENT}) \ * (?P<latex_bottom>{_ARGUMENT})
          | (?P<top>{_DECIMAL}) \ ?/\ ? (?P<bottom>{_DECIMAL})
        )
      | (?P<digits>{_DECIMAL})
        (?: (?: [eE] | \ *(?:\\times|\\cdot|[×x*·])\ *10\ *\^\ * )
            (?P<exponent> [-+]?\d{{1,3}}(?!\d) | \{{\ *[-+]?\d{{1,3}}\ *\}} )
        )?
    )
    """,
    re.VERBOSE,
)

_UNIT = r"(?:[mck]?m|[mk]?g|m?[lL]|s|h|ft|in|yd|mi|lbs?|oz|mph|st|nd|rd|th|[ap]m|[A-Za-z]{4,})"
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_DEGREES = re.compile(r"\^ ?(?:\\circ|\{\\circ\})|\\degree")
_POWER_OF_UNIT = re.compile(rf"(?<![\\A-Za-z])({_UNIT}) *\^(?:-?[123]|\{{-?[123]\}})")

# On either side of a number, these make it part of something whose value is another.
_BOUND_BEFORE = re.compile(
    r"""(?: (?: \^ | [A-Za-z\d}]_ | √ | sqrt(?:\[\d\])? | frac | overline
              | (?<![A-Za-z])(?:log|ln|exp|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?)(?![A-Za-z]) | \}\ ?\{ )
            [\ {(]* (?:[\w.]+\ ?[-+*]\ ?)?
          | [\w})]/ | \d[.:] | (?<![\d,])\d+, | \d,\d{3}, | \d\{,\}
        )\Z""",
    re.VERBOSE,
)
_BOUND_AFTER = re.compile(r"\ ?(?:\^|√|π|\\sqrt|\\?pi\b|/\ ?(?:\\|π|√))|_\{?[^\W_]|\}\ ?\{|,\d")
_CONTEXT = 40

_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}|(?<=\d)[^\W\d_a-zA-Z]{2,}")
_WORDS_IN_PROSE = 3
# What may lead up to a result: a phrase that ends in "is", or an equation that starts from a name or a sum.
_LEAD_IN = re.compile(
    r"""(?: (?: [^\d=,+*/^-]* (?:_\{?\d+\}? | \(\d+\))? \ * | (?:[^A-Za-z,=] | ,\d | \\[a-z]+ | x(?=\ ?\d))* )
            (?<![<>!]) [=≈] (?: (?:(?!\b(?:or|and)\b)[^,;])* [=≈] )?
          | .* \b(?:is|equals)\b
        )""",
    re.VERBOSE | re.DOTALL,
)
_DECORATION = re.compile(
    r"\\(?:[$%!,;:()\[\] ]|left|right|quad|approx|displaystyle)|\*\*|</?\w+>|(?<=[^\W\d])[-/](?=[^\W\d]{2})"
    rf"|/(?={_UNIT}\b|[^\W\d]{{3}})"
)
_MATHS = re.compile(rf"[\d\\+*/^=<>≤≥≠±×÷√∞|{_MINUS}α-ω]")
_PAIR_OR_FACTORIAL = re.compile(r"[(\[]-?\d+,\d|\d!")
# The f( of f(2), or the x of x2.
_NAME_BEFORE = re.compile(r"(?:[A-Za-z]'*(?:\\left)?\( *|\b[a-z])\Z")
# After a space, letters are a word or a unit, unless they are one variable, a usual product or a function.
_FACTOR = r"(?![ap]\b|by|my|hz)(?:[a-z][xyz]?|xyz|abc?|bc|mn|pq|uv|(?:sin|cos|tan|log|ln)(?=\(| [a-z]\b))\b"
_VARIABLE_AFTER = re.compile(rf"(?!{_UNIT}\b)[A-Za-z]| +(?!{_UNIT}\b){_FACTOR}")

# With no traps, a model's 1/0 is a number that equals no answer, not an exception.
_ARITHMETIC = Context(prec=60, traps=[])


def last_number(text: str) -> Decimal | None:
    """Returns the text's last number, or None if it is ambiguous (3,5) or part of an expression (2^3)."""
    match = _last_match(_plain(text))
    return _value(match) if match else None


def only_number(text: str) -> Decimal | None:
    """Returns the number, if that is all that the text states. Words, units and "x =" may surround it."""
    text = _plain(text)
    lead_in = _LEAD_IN.match(text)
    statement = text[lead_in.end() :] if lead_in else text
    statement = re.sub(rf"^[\s$]*[{_MINUS}]\s+", "-", statement).lstrip().removeprefix("+")
    match = _last_match(statement)
    if match is None or _PAIR_OR_FACTORIAL.search(statement) or not _stands_alone(*_sides(match)):
        return None
    return _value(match)


def concluding_number(text: str) -> Decimal | None:
    """As `only_number`, but a worked solution may come first."""
    match = _last_match(_plain(text))
    if match is None or len(_WORD.findall(_sides(match)[0])) < _WORDS_IN_PROSE:
        return only_number(text)
    before, after = _sides(match)
    # Only the number's own clause must be free of other mathematics.
    before = re.split(r"(?<![<>!])=|[≈\n]", _WORD.split(before)[-1])[-1]
    after = _WORD.split(after)[0].partition("\n")[0].rstrip("/-")
    return _value(match) if _stands_alone(before, after) else None


def _plain(text: str) -> str:
    """Writes powers and fractions in one way, and drops the powers that belong to units."""
    text = _TEXT_COMMAND.sub(r" \1 ", text)
    text = _SUPERSCRIPT.sub(lambda match: f"^{{{_in_ascii(match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(lambda match: f" {_in_ascii(match[0])}", text)
    return _POWER_OF_UNIT.sub(r"\1", _DEGREES.sub("°", text))


def _in_ascii(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{FRACTION SLASH}", "/").replace("−", "-")


def _last_match(text: str) -> re.Match[str] | None:
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    before, after = _sides(matches[-1])
    return None if _BOUND_BEFORE.search(before[-_CONTEXT:]) or _BOUND_AFTER.match(after) else matches[-1]


def _sides(match: re.Match[str]) -> tuple[str, str]:
    return match.string[: match.start()], match.string[match.end() :]


def _stands_alone(before: str, after: str) -> bool:
    if _NAME_BEFORE.search(before) or _VARIABLE_AFTER.match(after):
        return False
    return not _MATHS.search(_DECORATION.sub(" ", f"{before} {after}"))


def _value(match: re.Match[str]) -> Decimal | None:
    if match["digits"]:
        number = Decimal(f"{_bare(match['digits'])}e{_bare(match['exponent'] or '0')}")
    else:
        top, bottom = (Decimal(_bare(match[part] or match[f"latex_{part}"])) for part in ("top", "bottom"))
        if match["whole"] and not 0 < top < bottom:
            return None
        number = _ARITHMETIC.divide(_ARITHMETIC.fma(Decimal(match["whole"] or 0), bottom, top), bottom)
    return number.copy_negate() if match["minus"] else number


def _bare(number: str) -> str:
    return re.sub(r"[^-\d.]", "", number)
