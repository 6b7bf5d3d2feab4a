"""An exception from a user's code, in one line."""

import asyncio
import sysconfig
import traceback
from pathlib import Path

from tetherlm.text import shorten

# Graders that run a model's code meet its exit(). Ctrl-C is not among these: it stops the run.
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)

_NOT_THE_USERS = (
    "<",
    str(Path(__file__).parent),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)


def describe_exception(error: BaseException) -> str:
    """Its type and message, and the last line of the user's own code that it passed through."""
    message = " ".join(str(error).split())
    message = message if message.isprintable() else repr(message)
    summary = f"{type(error).__name__}: {shorten(message, 300)}" if message else type(error).__name__
    return summary + user_line(error)


def user_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
