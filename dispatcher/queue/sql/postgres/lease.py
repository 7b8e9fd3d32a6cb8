"""The lease on leadership, by PostgreSQL's clock.

It has its own connection and thread, so a long transaction delays no renewal. Each statement
commits by itself, so a holder that freezes keeps no lock on the row.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import structlog

from dispatcher.model.errors import Occupied, StorageError
from dispatcher.queue.sql.postgres.connection import Connection, connect, name_of, storage_errors
from dispatcher.queue.sql.term import LEADER, Term, uptime_s

log = structlog.get_logger()

# As shares of the lease.
RENEW_EVERY = 0.1
CALL_DEADLINE = 0.4
ACT_FOR = 0.8
"""Counted from before a renewal is sent. The rest is the margin for calls that are under way."""

_NOW = "extract(epoch FROM clock_timestamp())::numeric"
_EPOCH = "split_part(settings.value, ' ', 1)::bigint"
_RUNS = f"split_part(settings.value, ' ', 2)::numeric > {_NOW}"
_END = f"({_NOW} + %(lease_s)s::numeric)::text"

CURRENT_EPOCH = f"SELECT {_EPOCH} FROM settings WHERE name = '{LEADER}'"
HELD = f"SELECT 1 FROM settings WHERE name = '{LEADER}' AND {_RUNS}"
_TAKE = f"""
    INSERT INTO settings VALUES ('{LEADER}', %(least)s::bigint::text || ' ' || {_END})
    ON CONFLICT (name) DO UPDATE
    SET value = greatest({_EPOCH} + 1, %(least)s::bigint)::text || ' ' || {_END}
    WHERE NOT {_RUNS}
    RETURNING {_EPOCH}
"""
_OURS = f"name = '{LEADER}' AND {_EPOCH} = %(epoch)s RETURNING 1"
_RENEW = f"UPDATE settings SET value = {_EPOCH}::text || ' ' || {_END} WHERE {_OURS}"
_GIVE_UP = f"UPDATE settings SET value = {_EPOCH}::text || ' 0' WHERE {_OURS}"


class LeaseRow:
    """Asks about the lease, and connects whenever it must."""

    held = HELD
    what = "the lease on"

    def __init__(self, url: str, lease_s: float) -> None:
        self.name = name_of(url)
        self.occupied = f"another dispatcher holds {self.what} {self.name}"
        self.lease_s = lease_s
        self._url = url
        self._thread = ThreadPoolExecutor(1, "lease")
        self._connection: Connection | None = None

    async def is_held(self) -> bool:
        return await self.ask(self.held) is not None

    async def ask(self, statement: str, **values: object) -> Any:
        """The first value of the answer, or None."""
        return await asyncio.wrap_future(self._thread.submit(self._ask, statement, values))

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _ask(self, statement: str, values: dict[str, object]) -> Any:
        try:
            with storage_errors(self.name):
                if self._connection is None:
                    self._connection = connect(self._url, self.lease_s * CALL_DEADLINE)
                row = self._connection.execute(statement, values).fetchone()
        except StorageError:
            self._disconnect()
            raise
        return row[0] if row else None

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class Lease:
    """The event loop drives the renewals, so a dispatcher whose loop hangs is replaced."""

    renew = _RENEW
    release = _GIVE_UP
    loss = "another has taken over"

    def __init__(self, row: LeaseRow, term: Term) -> None:
        self.term = term
        self._row = row
        self._renewing = asyncio.create_task(self._keep_renewing())
        self.lost = asyncio.create_task(self._until_lost())

    @classmethod
    async def take(cls, url: str, lease_s: float, least_epoch: int) -> Self:
        row = LeaseRow(url, lease_s)
        try:
            asked_at = uptime_s()
            epoch = await row.ask(_TAKE, lease_s=lease_s, least=least_epoch)
            if epoch is None:
                raise Occupied(row.occupied)
        except BaseException:
            row.close()
            raise
        return cls(row, Term(epoch, asked_at + lease_s * ACT_FOR))

    def require_lead(self) -> None:
        self.term.require()

    def when_deposed(self, listener: Callable[[], None]) -> None:
        self.lost.add_done_callback(lambda lost: None if lost.cancelled() else listener())

    async def give_up(self) -> None:
        """Spares a standby the wait."""
        self.term.end("it is stopping")
        self._renewing.cancel()
        self.lost.cancel()
        try:
            with suppress(StorageError):
                await self._row.ask(self.release, epoch=self.term.epoch)
        finally:
            self._row.close()

    async def _keep_renewing(self) -> None:
        lease_s, failing = self._row.lease_s, False
        while True:
            await asyncio.sleep(lease_s * RENEW_EVERY / (4 if failing else 1))
            if self.term.over:
                return
            asked_at = uptime_s()
            try:
                renewed = await self._row.ask(self.renew, lease_s=lease_s, epoch=self.term.epoch)
            except StorageError as error:
                if not failing:
                    log.warning("cannot renew the lease; will keep trying", error=str(error))
                failing = True
                continue
            failing = False
            if renewed:
                self.term.ends_at = asked_at + lease_s * ACT_FOR
            else:
                self.term.end(self.loss)

    async def _until_lost(self) -> None:
        # Another thread may end the term, and the loop's timers do not count a suspension.
        while not self.term.over:
            await asyncio.sleep(min(self.term.ends_at - uptime_s(), 0.25))
