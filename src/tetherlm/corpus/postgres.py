"""The PostgreSQL back end: two tables, shared by every corpus in a database."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tetherlm.corpus.manifest import Manifest, damaged
from tetherlm.corpus.postgres_session import ConnectionLost, PostgresSession
from tetherlm.errors import InputError, StoreError
from tetherlm.readers.addresses import Address

logger = logging.getLogger(__name__)

RECONNECT_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_COPY_BYTES = 4 << 20
_DELETE_BLOCKS = 1 << 15
_TABLES = """
CREATE TABLE IF NOT EXISTS tetherlm_corpora (name text PRIMARY KEY, manifest bytea NOT NULL);
CREATE TABLE IF NOT EXISTS tetherlm_blocks (
    corpus text, generation text, array_name text, number bigint, data bytea NOT NULL,
    PRIMARY KEY (corpus, generation, array_name, number)
);
ALTER TABLE tetherlm_blocks ALTER data SET STORAGE EXTERNAL
"""


def _lock_key(*names: str) -> int:
    return int.from_bytes(hashlib.sha256("\0".join(("tetherlm", *names)).encode()).digest()[:8], signed=True)


def _has_tables(session: PostgresSession) -> bool:
    return session.run("SELECT to_regclass('tetherlm_blocks') IS NOT NULL")[0][0]


def _published(session: PostgresSession, name: str) -> bytes | None:
    rows = session.run("SELECT manifest FROM tetherlm_corpora WHERE name = %s", name)
    return rows[0][0] if rows else None


def _lock_generation(session: PostgresSession, generation: str) -> None:
    """Keeps writers from deleting the generation's blocks while this session lasts."""
    session.run("SELECT pg_advisory_lock_shared(%s)", _lock_key("generation", generation))


class PostgresSnapshot:
    def __init__(self, address: Address, manifest: Manifest, session: PostgresSession | None = None) -> None:
        self.name, self.manifest = address.shown, manifest
        self._address, self._session = address, session
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's spawned workers make connections of their own.
        return PostgresSnapshot, (self._address, self.manifest)

    def get(self, array: str, numbers: Sequence[int]) -> list[bytes]:
        if self._closed:
            raise StoreError(f"{self.name} was closed. Open it again to read it.")
        for pause in RECONNECT_PAUSES:
            try:
                return self._fetch(array, numbers)
            except ConnectionLost:
                logger.warning("Lost the connection to %s; trying again.", self.name)
                self._disconnect()
                time.sleep(pause)
        return self._fetch(array, numbers)

    def close(self) -> None:
        self._closed = True
        self._disconnect()

    def _disconnect(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def _fetch(self, array: str, numbers: Sequence[int]) -> list[bytes]:
        if self._session is None or self._session.process != os.getpid():
            self._session = PostgresSession(self._address)
            _lock_generation(self._session, self.manifest.generation)
        # A subquery for each number is one index lookup, whatever the planner believes of a fresh table.
        rows = self._session.run(
            "SELECT (SELECT data FROM tetherlm_blocks"
            " WHERE corpus = %s AND generation = %s AND array_name = %s AND number = wanted)"
            " FROM unnest(%s::bigint[]) WITH ORDINALITY AS request (wanted, place) ORDER BY place",
            *(self._address.name, self.manifest.generation, array, list(numbers)),
        )
        for number, (block,) in zip(numbers, rows, strict=True):
            if block is None:
                what = f"block {number} of the {array} in {self.name}"
                raise damaged(what, "is missing: the corpus was replaced or damaged")
        return [block for (block,) in rows]


class PostgresStore:
    def __init__(self, store: str) -> None:
        self._address = Address.parse(store)
        self.name = self._address.shown

    def open(self) -> PostgresSnapshot:
        session, name = PostgresSession(self._address), self._address.name
        published = _published(session, name) if _has_tables(session) else None
        while published is not None:
            manifest = Manifest.from_bytes(published, self.name)
            _lock_generation(session, manifest.generation)
            # A writer may have replaced the corpus between those two steps.
            if (latest := _published(session, name)) == published:
                return PostgresSnapshot(self._address, manifest, session)
            published = latest
        raise InputError(f"{self.name} holds no corpus. Check the name after the #, or run tetherlm ingest.")

    @contextmanager
    def transaction(self) -> Iterator["PostgresTransaction"]:
        session = PostgresSession(self._address)
        try:
            if not _has_tables(session):
                session.run("BEGIN")
                session.run("SELECT pg_advisory_xact_lock(%s)", _lock_key("tables"))
                for statement in _TABLES.split(";"):
                    session.run(statement)
                session.run("COMMIT")
            key = _lock_key("writer", self._address.name)
            session.run("BEGIN ISOLATION LEVEL READ COMMITTED")
            if not session.run("SELECT pg_try_advisory_xact_lock(%s)", key)[0][0]:
                raise InputError(f"another ingest is writing to {self.name}. Wait for it to end.")
            try:
                yield PostgresTransaction(session, self._address.name)
            except Exception:
                # Closing would roll back too, but might not have freed the lock before a retry asks for it.
                with suppress(StoreError):
                    session.run("ROLLBACK")
                raise
        finally:
            session.close()


class PostgresTransaction:
    def __init__(self, session: PostgresSession, name: str) -> None:
        self._session, self._name = session, name
        self._rows: list[tuple[str, str, str, int, bytes]] = []
        self._pending_bytes = 0
        self.exists = _published(session, name) is not None

    def begin(self, base: Manifest) -> None:
        self._generation = base.generation

    def put(self, array: str, number: int, block: bytes) -> None:
        self._rows.append((self._name, self._generation, array, number, block))
        self._pending_bytes += len(block)
        if self._pending_bytes >= _COPY_BYTES:
            self._copy()

    def publish(self, manifest: Manifest) -> None:
        self._copy()
        self._session.run(
            "INSERT INTO tetherlm_corpora VALUES (%s, %s)"
            " ON CONFLICT (name) DO UPDATE SET manifest = excluded.manifest",
            *(self._name, manifest.to_bytes()),
        )
        self._delete_unread_generations()
        self._session.run("COMMIT")

    def _copy(self) -> None:
        with (
            self._session.cursor() as cursor,
            cursor.copy("COPY tetherlm_blocks FROM STDIN (FORMAT BINARY)") as copy,
        ):
            copy.set_types(["text", "text", "text", "int8", "bytea"])
            for row in self._rows:
                copy.write_row(row)
        self._rows, self._pending_bytes = [], 0

    def _delete_unread_generations(self) -> None:
        """A generation that a reader still holds is left for the next ingest to delete."""
        run = self._session.run
        earlier = run(
            "SELECT generation, max(number) FROM tetherlm_blocks"
            " WHERE corpus = %s AND generation <> %s GROUP BY generation",
            *(self._name, self._generation),
        )
        for generation, last in earlier:
            if run("SELECT pg_try_advisory_xact_lock(%s)", _lock_key("generation", generation))[0][0]:
                # In steps, so that no statement on a huge corpus outlasts the deadline.
                for first in range(0, last + 1, _DELETE_BLOCKS):
                    run(
                        "DELETE FROM tetherlm_blocks"
                        " WHERE corpus = %s AND generation = %s AND number >= %s AND number < %s",
                        *(self._name, generation, first, first + _DELETE_BLOCKS),
                    )
