"""The stored sum of this month's spend, and the part of history that it does not cover."""

import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from dispatcher.model.container import Container
from dispatcher.model.instance import InstanceRecord
from dispatcher.queue import codec
from dispatcher.queue.sql import rows
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.history import History, not_before, read_containers
from dispatcher.queue.sql.instances import read_records
from dispatcher.queue.sql.tables import containers, instances

Spans = tuple[tuple[int, int], ...]
"""The first and last of each run of sequence numbers."""

_SETTING = "spending"
_GAP_WORTH_SKIPPING = 200


@dataclass(frozen=True, slots=True)
class StoredSpending:
    until: float = 0.0
    by_user: Mapping[str, int] = field(default_factory=dict)
    """From the start of the month that `until` is in."""
    unsettled: Spans = ((0, sys.maxsize),)
    """Only these containers can cost anything later."""


def spans_of(unfinished: Iterable[int], newest: int) -> Spans:
    spans: list[tuple[int, int]] = []
    for sequence in sorted([*unfinished, newest + 1]):
        joins = spans and sequence - spans[-1][1] < _GAP_WORTH_SKIPPING
        spans.append((spans.pop()[0] if joins else sequence, sequence))
    return *spans[:-1], (spans[-1][0], sys.maxsize)


def load(connection: sa.Connection) -> StoredSpending:
    stored = rows.setting(connection, _SETTING)
    return StoredSpending() if stored is None else codec.decode(StoredSpending, stored)


def save(spending: StoredSpending, connection: sa.Connection) -> None:
    rows.put_setting(connection, _SETTING, codec.encode(spending))


class UnsettledHistory(History):
    """As it was when `unfinished` was copied. Its time does not grow with what was settled."""

    def __init__(
        self, database: Database, spans: Spans, unfinished: Mapping[str, Container]
    ) -> None:
        super().__init__(database)
        self._spans = spans
        self._unfinished = unfinished

    async def containers(self, since: float, until: float) -> AsyncIterator[list[Container]]:
        yield [container for container in self._unfinished.values() if container.attempts]
        key, wanted = containers.c.sequence, containers.c.finished_at >= since
        for span in self._spans:
            async for page in self._pages(key, wanted, read_containers, span):
                yield [container for container in page if container.uuid not in self._unfinished]

    async def instances(self, since: float) -> AsyncIterator[list[InstanceRecord]]:
        wanted = not_before(instances.c.gone_at, since)
        yield await self._database.transact(lambda connection: read_records(connection, wanted))
