"""Describes an exception from a user's code in one line."""

import asyncio
import sysconfig
import traceback
from pathlib import Path

from tetherlm.text import shorten

_PACKAGE = Path(__file__).parents[1]


class TimedOut(BaseException):
    """A call took too long. It is no `Exception`, so that a user's `except Exception` lets it through."""


# Graders that run a model's code meet its exit(). Ctrl-C is not among these: it stops the run.
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError, TimedOut)


def describe_exception(error: BaseException) -> str:
    """Returns its type and message, and the user's line that it came from."""
    message = " ".join(str(error).split())
    message = message if message.isprintable() else repr(message)
    summary = f"{type(error).__name__}: {shorten(message, 300)}" if message else type(error).__name__
    return summary + user_line(error)


def user_line(error: BaseException) -> str:
    """Cites the last line of the user's own code that the error passed through, and never one of ours."""
    own, installed = [], []
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        if frame.filename.startswith("<") or path.is_relative_to(_PACKAGE):
            continue
        if {"site-packages", "dist-packages"}.intersection(path.parts):
            installed.append(frame)
        elif not path.is_relative_to(sysconfig.get_path("stdlib")):
            own.append(frame)
    # If the user's code is itself installed, it is the first that we called.
    cited = own[-1:] or installed[:1]
    return f" ({cited[0].filename}, line {cited[0].lineno})" if cited else ""
