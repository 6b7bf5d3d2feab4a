"""The process in which math-verify runs. A line of JSON, [answer, completion], gets a line with 1 or 0.

It is run as a script, with the seconds of processor time that a comparison may take.
"""

import json
import logging
import math
import re
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace

_ADDRESS_SPACE = 2**30
# math-verify would drop the letters of 2ab or x + t, since some unit is spelled so.
_ENDS_IN_VARIABLE = re.compile(
    r"(?:[\d}]|[-+*=]\s*)(?!(?:[cmk]m|kg|ft|lb|hr|[ap]m|st|nd|rd|th)\b)[a-z]{1,2}[\s}$.]*\Z"
)
# It also rounds to six places, which makes all small numbers equal.
_RELATIVE_TOLERANCE = 1e-3


def main(seconds: float) -> None:
    results, sys.stdout = sys.stdout, sys.stderr  # What a library prints is no result.
    logging.disable()  # math-verify warns that its own timeouts are off.
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
    from sympy import Number

    def read(text: str) -> list[object]:
        normalization = LatexExtractionConfig().normalization_config
        normalization = replace(normalization, units=not _ENDS_IN_VARIABLE.search(text))
        latex = LatexExtractionConfig(normalization_config=normalization)
        return parse(text, [latex, ExprExtractionConfig()], parsing_timeout=None)

    def equal(answer: str, completion: str) -> bool:
        expected, given = read(answer), read(completion)
        if not verify(expected, given, timeout_seconds=None):
            return False
        numbers = [float(one) for one in expected + given if isinstance(one, Number)]
        return len(numbers) != 2 or math.isclose(*numbers, rel_tol=_RELATIVE_TOLERANCE)

    equal("$x$", "$y$")  # The parser is built at its first use, which no completion should pay for.
    with suppress(ValueError):  # macOS has no such limit, and a lower one may be set already.
        resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    # With no handler the signal ends the process, even inside arithmetic that never returns to Python.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(int(equal(*json.loads(line))), file=results, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
