"""The process in which math-verify runs. A line of JSON, [answer, completion], gets a line with 1 or 0.

It is run as a script, with the seconds of processor time that a comparison may take.
"""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress

_ADDRESS_SPACE = 2**30


def main(seconds: float) -> None:
    results, sys.stdout = sys.stdout, sys.stderr  # What a library prints is no result.
    logging.disable()  # math-verify warns that its own timeouts are off.
    from math_verify import parse, verify

    def equal(answer: str, completion: str) -> bool:
        expected, given = (parse(text, parsing_timeout=None) for text in (answer, completion))
        return verify(expected, given, timeout_seconds=None)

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
