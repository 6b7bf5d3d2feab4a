"""Describes an exception from a user's code in one line, without the secrets that it may hold."""

import asyncio
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from tetherlm.text import excerpt, shorten

_PACKAGE = Path(__file__).parents[1]

_SECRET_NAME = r"(?:key|token|secret|pass(?:w(?:or)?d)?|credentials?|auth|sig(?:nature)?)"
# In each pattern the group is kept, and what follows it is masked.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A URL's password. It runs to the last @, since people paste passwords that hold one.
        r"(://[^\s:/@]{0,200}:)(?!\d+/)[^\s'\"]{1,500}(?=@)",
        r"(://)[\w-]{16,500}(?=@)",
        # The keys of OpenAI, Anthropic, Hugging Face and GitHub, wherever they stand.
        r"(\b)(?:sk-|hf_|gh[opsu]_|github_pat_)[\w-]{20,}",
        rf"([?&][\w.-]{{0,40}}{_SECRET_NAME}=)[^\s&#'\"]+",
        r"(\bbearer\s+)(?![a-z]{1,14}\b(?![-=+/]|\.\w))[\w.~+/=-]+",
        r"(authorization['\"]?\s*[:=,]\s*b?['\"]?(?:bearer|basic|token)\s+)[^\s'\"]+",
        # A header or a field, as Python, JSON and libpq print them.
        r"((?:api[-_]?key|(?:access|auth)[-_]token|client_secret|password)['\"]?(?:=|:\s*b?(?=['\"]))['\"]?)"
        r"[^\s&'\",]+",
        r"((?:api[-_]?key|\btoken|secret|password)\s*=\s*b?['\"]|x-api-key:\s*)[^\s'\"]+",
    )
]
_SECRET_VARIABLE = re.compile(rf"(?:[-_]|^|API|PG){_SECRET_NAME}S?(?:_\d+)?$", re.IGNORECASE)
# A shorter value, such as "1" or "EMPTY", would match ordinary text.
_SHORTEST_SECRET = 8


class TimedOut(BaseException):
    """A call took too long. It is no `Exception`, so that a user's `except Exception` lets it through."""


# Graders that run a model's code meet its exit(). Ctrl-C is not among these: it stops the run.
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError, TimedOut)


def secrets_in(variables: Mapping[str, str]) -> list[str]:
    """Returns the values of those with names such as `OPENAI_API_KEY`."""
    return [value for name, value in variables.items() if _SECRET_VARIABLE.search(name)]


def mask_values(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(map(str.strip, secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***").replace(quote(secret, safe="", errors="replace"), "***")
    return text


def mask_secrets(text: str) -> str:
    """Masks keys and passwords in an error's URLs and headers, and the values of secret variables."""
    text = mask_values(text, secrets_in(os.environ))
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text


def describe_value(value: object) -> str:
    """What a user's function returned, which may be a server's error."""
    return shorten(mask_secrets(excerpt(value, 10**4)), 60)


def describe_exception(error: BaseException) -> str:
    """Returns its type and message, and the user's line that it came from."""
    message = " ".join(mask_secrets(str(error)).split())
    message = message if message.isprintable() else repr(message)
    summary = f"{type(error).__name__}: {shorten(message, 300)}" if message else type(error).__name__
    return summary + user_line(error)


def user_line(error: BaseException) -> str:
    """Cites the last line of the user's own code that the error passed through, and never one of ours."""
    if line := getattr(error, "line_in_child", None):
        return line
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
