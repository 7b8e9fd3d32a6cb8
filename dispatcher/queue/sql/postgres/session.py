"""Transactions on PostgreSQL: fenced by the epoch, and settled if the connection breaks.

A leader's connection holds an advisory lock. Each new one ends the lock's holder and takes the
lock, so no earlier transaction, its own or a frozen predecessor's, is open from then on. Each
write leaves its number in a row, which then tells whether an unanswered COMMIT took effect.
"""

import select
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg
import sqlalchemy as sa

from dispatcher.model.errors import DispatchError, StorageError
from dispatcher.queue.sql import schema
from dispatcher.queue.sql.postgres.connection import Connection, connect, name_of, storage_errors
from dispatcher.queue.sql.postgres.lease import CURRENT_EPOCH, HELD
from dispatcher.queue.sql.term import Term

T = TypeVar("T")

DEADLINE_S = 60.0
"""For each call to the server, and for settling a commit."""

_LAST_WRITE = "last_write"
_LOCK_CLASS = 0x6372756E
_LOCK_FOR_MIGRATION = f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, 0)"
# By the table's id, so that queues in different schemas of one database do not meet.
_TRY_LOCK = f"SELECT pg_try_advisory_lock({_LOCK_CLASS}, 'settings'::regclass::oid::int)"
_END_HOLDER = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = {_LOCK_CLASS} AND objid = 'settings'::regclass
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND granted AND ({CURRENT_EPOCH}) = %s
"""
_START_NUMBERING = f"""
    INSERT INTO settings VALUES ('{_LAST_WRITE}', %s)
    ON CONFLICT (name) DO UPDATE SET value = excluded.value
"""
_READ_NUMBER = f"SELECT value FROM settings WHERE name = '{_LAST_WRITE}'"
_SEAL = f"""
    WITH numbered AS (
        UPDATE settings SET value = %s
        WHERE name = '{_LAST_WRITE}' AND txid_current_if_assigned() IS NOT NULL RETURNING 1
    )
    SELECT ({CURRENT_EPOCH}), EXISTS (SELECT FROM numbered)
"""


class PostgresSession:
    """Implements `SqlSession` on one connection, which is made again if it breaks.

    One transaction runs at a time. After `lead`, none begins unless the leader's term still holds.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.name = name_of(url)
        self._lock = threading.Lock()
        self._term: Term | None = None
        self._writes = 0
        self._closed = False
        self._link: tuple[sa.Connection, Connection] | None = None
        # Parameters hold users' environments, which must not reach a log through an error.
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=lambda: connect(url, DEADLINE_S),
            poolclass=sa.NullPool,
            hide_parameters=True,
            use_native_hstore=False,
        )
        with storage_errors(self.name), self._engine.connect() as connection:
            _raw(connection).autocommit = False
            with connection.begin():
                self._migrate_unless_led(connection)

    def lead(self, term: Term) -> None:
        with self._lock, storage_errors(self.name):
            self._disconnect()
            self._term = term
            self._connect(first=True)
        self.run(lambda connection: schema.migrate(connection, self.name))

    def run(self, work: Callable[[sa.Connection], T]) -> T:
        with self._lock:
            if self._closed:
                raise StorageError(f"{self.name} is closed")
            if self._term:
                self._term.require()
            try:
                with storage_errors(self.name):
                    return self._transact(work)
            except StorageError:
                if self._term:
                    self._term.require()
                raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _migrate_unless_led(self, connection: sa.Connection) -> None:
        """A newer standby must not change the tables under an older leader."""
        connection.exec_driver_sql(_LOCK_FOR_MIGRATION)
        empty = schema.stored_revision(connection, self.name) is None
        if empty or not connection.exec_driver_sql(HELD).first():
            schema.migrate(connection, self.name)

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        if self._link and _has_hung_up(self._link[1]):
            self._disconnect()
        connection, raw = self._link or self._connect()
        try:
            transaction = connection.begin()
            answer = work(connection)
            wrote = self._seal(raw)
        except BaseException:
            self._roll_back(connection, raw)
            raise
        try:
            transaction.commit()
        except sa.exc.DBAPIError:
            self._disconnect()
            if wrote and not self._did_commit():
                raise
        self._writes += wrote
        return answer

    def _seal(self, raw: Connection) -> bool:
        """Refuse a stale epoch. Tells whether the transaction has written anything."""
        if self._term is None:
            return _value(raw, "SELECT txid_current_if_assigned()") is not None
        [(epoch, wrote)] = raw.execute(_SEAL, [self._number(self._writes + 1)])
        if epoch != self._term.epoch:
            raise self._term.yield_to_successor()
        self._term.require()
        return bool(wrote)

    def _did_commit(self) -> bool:
        if self._term is None:
            raise DispatchError(
                f"{self.name} did not confirm a commit, which may or may not have taken effect"
            )
        due_at = time.monotonic() + DEADLINE_S
        while time.monotonic() < due_at:
            self._term.require()
            try:
                return self._reconnect_and_count(in_doubt=1) > self._writes
            except (sa.exc.DBAPIError, psycopg.Error, StorageError):
                time.sleep(0.1)
        raise self._term.end("it could not learn whether a commit took effect")

    def _connect(self, first: bool = False) -> tuple[sa.Connection, Connection]:
        self._reconnect_and_count(first=first)
        assert self._link
        return self._link

    def _reconnect_and_count(self, in_doubt: int = 0, first: bool = False) -> int:
        """How many of this term's writes the database has."""
        connection = self._engine.connect()
        raw = _raw(connection)
        self._link = connection, raw
        try:
            stored = self._writes
            if term := self._term:
                raw.abandoned = lambda: term.over
                self._shut_out_others(raw, term)
                if first:
                    raw.execute(_START_NUMBERING, [self._number(0)])
                possible = {self._number(n): n for n in (stored, stored + in_doubt)}
                if (number := _value(raw, _READ_NUMBER)) not in possible:
                    raise term.end("the database has lost commits, as after a failover")
                stored = possible[str(number)]
            else:
                # Beside a leader, each transaction sees one moment, as it does on SQLite.
                raw.execute("SET default_transaction_isolation = 'repeatable read'")
            raw.autocommit = False
        except BaseException:
            self._disconnect()
            raise
        return stored

    def _shut_out_others(self, raw: Connection, term: Term) -> None:
        due_at = time.monotonic() + DEADLINE_S
        while time.monotonic() < due_at:
            locked = _value(raw, _TRY_LOCK)
            if _value(raw, CURRENT_EPOCH) != term.epoch:
                raise term.yield_to_successor()
            if locked:
                return
            term.require()
            raw.execute(_END_HOLDER, [term.epoch])
            time.sleep(0.01)
        raise StorageError(f"an earlier leader's connection to {self.name} will not end")

    def _number(self, writes: int) -> str:
        assert self._term
        return f"{self._term.epoch} {writes}"

    def _roll_back(self, connection: sa.Connection, raw: Connection) -> None:
        try:
            connection.rollback()
        except sa.exc.DBAPIError:
            raw.close()
        if raw.closed:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._link:
            (connection, _), self._link = self._link, None
            # A plain close would first wait for a rollback.
            connection.invalidate()
            connection.close()


def _raw(connection: sa.Connection) -> Connection:
    raw = connection.connection.driver_connection
    assert isinstance(raw, Connection)
    return raw


def _value(raw: Connection, query: str) -> object:
    row = raw.execute(query).fetchone()
    return row[0] if row else None


def _has_hung_up(raw: Connection) -> bool:
    """Between transactions, a server speaks only to say goodbye."""
    if raw.closed:
        return True
    poll = select.poll()
    poll.register(raw.fileno(), select.POLLIN)
    return bool(poll.poll(0))
