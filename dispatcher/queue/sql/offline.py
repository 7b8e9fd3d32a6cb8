"""A whole database, for backup and restore. Neither leads, and a backup migrates nothing.

Rows travel as plain values, the same from SQLite and PostgreSQL, in any of our formats.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dispatcher.model.errors import Conflict, NotFound, StorageError
from dispatcher.queue.protocol import Restoration
from dispatcher.queue.sql import rows, schema, sqlite
from dispatcher.queue.sql.database import require_psycopg
from dispatcher.queue.sql.schema import Damaged
from dispatcher.queue.sql.tables import metadata
from dispatcher.queue.sql.term import LEADER

_DEADLINE_S = 3600.0

Row = dict[str, Any]

_ROWS_AT_ONCE = 1000
_NOT_COPIED = {"alembic_version"}


@contextmanager
def snapshot(place: Path | str) -> Iterator[tuple[sa.Connection, str]]:
    """One moment of a database that may be in use, and its format."""
    if isinstance(place, Path) and not place.exists():
        raise NotFound(f"there is no queue to back up: {place} does not exist")
    with _transaction(place) as (connection, name):
        if isinstance(place, str):
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if (revision := schema.stored_revision(connection, name)) is None:
            raise NotFound(f"there is no queue to back up: {name} is empty")
        yield connection, revision


@contextmanager
def rebuilt(place: Path | str, revision: str, overwrite: bool) -> Iterator[sa.Connection]:
    """New tables in this format. Until the block ends without error, the old ones stand."""
    with _transaction(place) as (connection, name):
        if present := set(sa.inspect(connection).get_table_names()):
            _drop_queue(connection, name, present, overwrite)
        schema.upgrade(connection, revision)
        yield connection


def make_current(connection: sa.Connection) -> None:
    """Migrate rows that came from a backup, free them of its leader, and mark them."""
    schema.upgrade(connection, "head")
    epoch = int((rows.setting(connection, LEADER) or "0").split()[0])
    rows.put_setting(connection, LEADER, f"{epoch + 1} 0")
    mark_restored(connection)


def _drop_queue(connection: sa.Connection, name: str, present: set[str], overwrite: bool) -> None:
    from dispatcher.queue.sql.postgres.lease import HELD

    if not present & {"finished_counts", "idempotency_keys"}:
        raise StorageError(f"{name} is not a crunch-dispatch database; it was left untouched")
    if "settings" in present:
        # The lock keeps a dispatcher from taking the lease between our look and the drop.
        connection.exec_driver_sql("LOCK TABLE settings IN EXCLUSIVE MODE")
        if connection.exec_driver_sql(HELD).first():
            raise Conflict(f"a dispatcher is using {name}: stop it, and any standby, first")
    if not overwrite:
        raise Conflict(f"this would replace the queue in {name}; --force does that")
    for table in sorted(present & {*metadata.tables, "alembic_version"}):
        connection.execute(sa.schema.DropTable(sa.Table(table, sa.MetaData())))


def _transaction(place: Path | str) -> AbstractContextManager[tuple[sa.Connection, str]]:
    return _on_postgres(place) if isinstance(place, str) else _on_sqlite(place)


@contextmanager
def _on_sqlite(path: Path) -> Iterator[tuple[sa.Connection, str]]:
    name = f"the database {path}"
    with sqlite.storage_errors(name):
        engine = sqlite.open_engine(path, name)
        try:
            with engine.begin() as connection:
                yield connection, name
            # A close would pass over a failure here, and leave the rows in the log.
            engine.raw_connection().execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            engine.dispose()


@contextmanager
def _on_postgres(url: str) -> Iterator[tuple[sa.Connection, str]]:
    require_psycopg()
    from dispatcher.queue.sql.postgres.connection import connect, name_of, storage_errors

    engine = sa.create_engine(
        "postgresql+psycopg://",
        creator=lambda: connect(url, _DEADLINE_S),
        isolation_level="READ COMMITTED",
        poolclass=sa.NullPool,
        hide_parameters=True,
        use_native_hstore=False,
    )
    with storage_errors(name_of(url)), engine.begin() as connection:
        yield connection, name_of(url)


def tables(connection: sa.Connection) -> list[str]:
    return sorted(set(sa.inspect(connection).get_table_names()) - _NOT_COPIED)


def read_table(connection: sa.Connection, table: str) -> Iterator[Row]:
    query = sa.select(_untyped(connection, table)).execution_options(yield_per=_ROWS_AT_ONCE)
    with connection.execute(query) as result:
        yield from map(dict, result.mappings())


def fill(connection: sa.Connection, contents: Iterable[tuple[str, Iterable[Row]]]) -> None:
    """Replace the rows of each table."""
    unfilled = set(tables(connection))
    for name, found in contents:
        if name not in unfilled:
            raise Damaged(f"{name!r} is not one of its tables")
        unfilled.remove(name)
        table, remaining = _untyped(connection, name), iter(found)
        connection.execute(table.delete())
        while batch := list(islice(remaining, _ROWS_AT_ONCE)):
            try:
                connection.execute(table.insert(), batch)
            except (sa.exc.IntegrityError, sa.exc.DataError, sa.exc.ArgumentError):
                raise Damaged(f"a row does not fit the table {name}") from None
    if unfilled:
        raise Damaged(f"it lacks the table {min(unfilled)}")


def mark_restored(connection: sa.Connection) -> None:
    rows.put_setting(connection, rows.RESTORATION, Restoration.UNSURVEYED)


def _untyped(connection: sa.Connection, table: str) -> sa.TableClause:
    columns = sa.inspect(connection).get_columns(table)
    return sa.table(table, *(sa.column(column["name"]) for column in columns))
