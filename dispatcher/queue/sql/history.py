"""All that was ever stored, in short transactions, so that the queue's commits go between them."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa

from dispatcher.model.container import Container
from dispatcher.model.instance import InstanceRecord
from dispatcher.queue.sql import rows
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import read_records
from dispatcher.queue.sql.tables import containers, instances

T = TypeVar("T")
Condition = sa.ColumnElement[bool]
Reader = Callable[[sa.Connection, Condition], list[T]]

PAGE_ROWS = 100
_DELETED_UNTIL = "containers_deleted_until"


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def containers(self, since: float, until: float) -> AsyncIterator[list[Container]]:
        """Those that were unfinished at some time between the two."""
        wanted = not_before(containers.c.finished_at, since)
        if math.isfinite(until):
            wanted &= containers.c.created_at < until
        return self._pages(containers.c.sequence, wanted, read_containers)

    async def by_uuid(self, uuids: Sequence[str]) -> dict[str, Container]:
        return await self._database.transact(lambda connection: rows.by_uuid(connection, uuids))

    def instances(self, since: float) -> AsyncIterator[list[InstanceRecord]]:
        return self._pages(instances.c.token, not_before(instances.c.gone_at, since), read_records)

    async def deleted_until(self) -> float:
        """The latest end of a container that has been deleted."""
        return await self._database.transact(_deleted_until)

    async def damage(self) -> str | None:
        """What a full scan finds wrong, and the way out."""
        if (found := await self._database.damage()) is None:
            return None
        return (
            f"{self._database.name} is damaged ({found}). Stop the dispatcher: "
            "`crunch-dispatch restore --force FILE` puts a backup in its place"
        )

    async def _pages(
        self,
        key: sa.Column[Any],
        wanted: Condition,
        read: Reader[T],
        span: tuple[int, int] | None = None,
    ) -> AsyncIterator[list[T]]:
        # A page is a range of keys and not a count of matches, which could take a long scan.
        def page(past: Condition, connection: sa.Connection) -> tuple[list[T], object]:
            keys = sa.select(key).where(past).order_by(key).limit(PAGE_ROWS)
            if not (found := connection.scalars(keys).all()):
                return [], None
            return read(connection, past & (key <= found[-1]) & wanted), found[-1]

        past: Condition = key.between(*span) if span else sa.true()
        while True:
            items, last = await self._database.transact(partial(page, past))
            if last is None:
                return
            yield items
            past = (key > last) & (key <= span[1]) if span else key > last


def note_deletion(connection: sa.Connection, finished_at: float) -> None:
    """Call when deleting containers, so that their time on VMs does not pass for idle time."""
    if finished_at > _deleted_until(connection):
        rows.put_setting(connection, _DELETED_UNTIL, repr(finished_at))


def _deleted_until(connection: sa.Connection) -> float:
    stored = rows.setting(connection, _DELETED_UNTIL)
    return -math.inf if stored is None else float(stored)


def not_before(end: sa.Column[float], since: float) -> Condition:
    return end.is_(None) | (end >= since) if math.isfinite(since) else sa.true()


def read_containers(connection: sa.Connection, which: Condition) -> list[Container]:
    return rows.read(connection, containers.select().where(which))
