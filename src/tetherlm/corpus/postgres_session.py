"""A PostgreSQL connection with a timeout on every request, whose errors show no password."""

import os
import socket
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tetherlm.errors import InputError, StoreError
from tetherlm.readers.addresses import Address
from tetherlm.text import first_line

TIMEOUT_SECONDS = 120.0
# The address may set any of these itself.
_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 30, "application_name": "tetherlm"}


class ConnectionLost(StoreError):
    """The server could not be reached or stopped answering; another try may work."""


class PostgresSession:
    def __init__(self, address: Address) -> None:
        self._shown, self._timed_out = address.shown, False
        try:
            options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(address.url, client_encoding="UTF8")
        except (psycopg.Error, UnicodeError):
            # libpq's own message quotes the address, password and all.
            raise InputError(
                f"store {address.shown} is not a valid PostgreSQL address. Check the options after the ?, "
                "and in a password write % as %25 and a space as %20."
            ) from None
        with self._as_store_errors():
            self._connection = psycopg.connect(**options, autocommit=True)
        self.process = os.getpid()
        self.close = weakref.finalize(self, _close, self._connection, self.process)

    def run(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        with self.cursor() as cursor:
            cursor.execute(query, values or None)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def cursor(self) -> Iterator[psycopg.Cursor]:
        # A frozen server keeps TCP alive and enforces no statement timeout, so the deadline is kept here.
        deadline = threading.Timer(TIMEOUT_SECONDS, self._abort)
        deadline.daemon = True
        deadline.start()
        try:
            with self._as_store_errors(), self._connection.cursor(binary=True) as cursor:
                yield cursor
        finally:
            deadline.cancel()

    def _abort(self) -> None:
        self._timed_out = True
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self._connection.fileno())) as connection,
        ):
            connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _as_store_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            reason = first_line(error)
            if self._timed_out:
                reason = f"no answer within {TIMEOUT_SECONDS:g} s"
            if _is_lost_connection(error):
                raise ConnectionLost(
                    f"cannot reach {self._shown}: {reason}. Check the server and the address, and try again."
                ) from None
            raise StoreError(f"PostgreSQL refused a request for {self._shown}: {reason}.") from None


def _is_lost_connection(error: psycopg.Error) -> bool:
    """A cancelled query and a lack of memory are `OperationalError`s too, but the server is still there."""
    if error.sqlstate is None:  # The error is the client's own: the server did not answer.
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "57P"))  # a broken connection; a shutdown


def _close(connection: psycopg.Connection, process: int) -> None:
    if os.getpid() == process:  # In a forked worker, the connection is still its parent's.
        connection.close()
