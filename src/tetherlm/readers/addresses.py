"""Parses PostgreSQL addresses, and removes their passwords from anything shown or saved."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from tetherlm.errors import InputError

_SCHEME = r"postgres(?:ql)?(?:\+\w+)?:/+"
_ADDRESS = re.compile(r"(?P<url>postgres(?:ql)?://(?:[^@/]*@)?[^#@]*)#(?P<name>[^#@]+)")
# Up to the last @, since people paste passwords that hold @, / or # as they are.
_USER_PASSWORD = re.compile(rf"({_SCHEME}[^:/?]*):(.*)@", re.DOTALL | re.IGNORECASE)
_QUERY_PASSWORD = re.compile(r"([?&])(?:ssl)?password=(.*?)(&(?=\w+=)|(?=#[^#]*\Z)|\Z)", re.DOTALL)
_KEYWORDS = re.compile(r"(?:^|\s)(?:host|hostaddr|dbname|user|password)\s*=")
_KEYWORD_PASSWORD = re.compile(r"(?:^|\s)(?:ssl)?password\s*=.*", re.DOTALL)


def is_address(store: str) -> bool:
    """Whether this is meant as a PostgreSQL address, well formed or not."""
    return re.match(_SCHEME, store, re.IGNORECASE) is not None


def is_other_address(store: str) -> bool:
    """Whether this is a URL or libpq's `host=... dbname=...`, which must not become a folder's name."""
    return "://" in store or len(_KEYWORDS.findall(store)) > 1


def redact(text: str) -> str:
    """A store address without its password. Any other text is returned as it is."""
    if not re.search(_SCHEME, text, re.IGNORECASE):
        return _KEYWORD_PASSWORD.sub("", text) if is_other_address(text) else text
    while match := _QUERY_PASSWORD.search(text):
        text = text[: match.start()] + (match[1] if match[3] else "") + text[match.end() :]
    return _USER_PASSWORD.sub(r"\1@", text)


@dataclass(frozen=True)
class Address:
    """A named corpus in a PostgreSQL database."""

    url: str = field(repr=False)
    name: str
    shown: str

    @classmethod
    def parse(cls, store: str) -> "Address":
        match = _ADDRESS.fullmatch(store)
        name = unquote(match["name"]) if match else ""
        if not match or not name.isprintable() or len(name) > 200:
            raise InputError(
                f"store {redact(store)!r} is not of the form postgresql://user@host/db#name. Name the corpus "
                "after the #, in up to 200 characters. In a password or name, write @ as %40, / as %2F and "
                "# as %23."
            )
        return cls(match["url"], name, redact(store))
