"""Connections on which every call has a deadline, and errors that hold no secret."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow

from dispatcher.config.sections.queue import public_url
from dispatcher.model.errors import InvalidInput, StorageError, StorageFull
from dispatcher.queue.sql.schema import Damaged

T = TypeVar("T")

CONNECT_TIMEOUT_S = 3
_SET_UP = """
    SELECT set_config('statement_timeout', %(ms)s, false),
           set_config('idle_in_transaction_session_timeout', %(ms)s, false),
           set_config('default_transaction_isolation', 'read committed', false),
           CASE WHEN current_setting('synchronous_commit') = 'off'
                THEN set_config('synchronous_commit', 'on', false) END
"""


class _Overdue(Exception):
    pass


class Connection(psycopg.Connection[TupleRow]):
    """The server's own timeouts are no help when it is the server that hangs."""

    deadline_s: float = CONNECT_TIMEOUT_S
    abandoned: Callable[[], bool] | None = None

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._in_time(gen), *args, **kwargs)
        except _Overdue:
            self.pgconn.finish()
            raise psycopg.OperationalError("it did not answer in time") from None

    def _in_time(self, steps: PQGen[T]) -> PQGen[T]:
        # psycopg resumes us ten times a second, whether or not the socket is ready.
        due_at = time.monotonic() + self.deadline_s
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted
                wanted = steps.send(ready)
                if time.monotonic() > due_at or (self.abandoned and self.abandoned()):
                    raise _Overdue
        except StopIteration as done:
            answer: T = done.value
            return answer


def connect(url: str, deadline_s: float) -> Connection:
    """In autocommit mode."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.ProgrammingError, UnicodeError):
        # libpq's own words would quote the URL.
        raise InvalidInput("Dispatch.Queue: libpq does not know a part of this URL") from None
    defaults = {
        "connect_timeout": CONNECT_TIMEOUT_S,
        "application_name": "crunch-dispatch",
        "target_session_attrs": "read-write",
    }
    options: dict[str, Any] = defaults | given | {"client_encoding": "utf8"}
    connection = Connection.connect(autocommit=True, **options)
    try:
        connection.execute(_SET_UP, {"ms": str(round(deadline_s * 1000))})
    except BaseException:
        connection.close()
        raise
    connection.deadline_s = deadline_s
    return connection


def name_of(url: str) -> str:
    return f"the database {public_url(url)}"


@contextmanager
def storage_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise error.in_database(name) from error
    except (sa.exc.DBAPIError, psycopg.Error) as error:
        cause: Any = getattr(error, "orig", error)
        if isinstance(cause, psycopg.errors.DiskFull):
            raise StorageFull(f"the disk that holds {name} is full") from None
        # An error's detail may quote a row, and so a container's environment.
        words = cause.diag.message_primary or " ".join(str(cause).split())
        if isinstance(cause, psycopg.errors.DataCorrupted | psycopg.errors.IndexCorrupted):
            raise Damaged(words).in_database(name) from None
        raise StorageError(f"cannot use {name}: {words}") from None
