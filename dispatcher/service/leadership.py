"""Who leads: the holder of our lease, of Arvados's advisory lock, or else of the directory."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Protocol

import structlog

from dispatcher.config.schema import Config
from dispatcher.config.sections.queue import ARVADOS, SQLITE
from dispatcher.queue.sql.database import require_psycopg

if TYPE_CHECKING:
    from dispatcher.queue.sql.postgres.lease import LeaseRow

log = structlog.get_logger()


class Lead(Protocol):
    def require_lead(self) -> None:
        """Raises Deposed."""

    def when_deposed(self, listener: Callable[[], None]) -> None: ...


def may_have_standby(config: Config) -> bool:
    """Whether a PostgreSQL server decides, rather than the state directory's lock."""
    if config.dispatch.queue == ARVADOS:
        return any(config.postgresql.connection.values())
    return config.dispatch.queue != SQLITE


def leaders_seat(config: Config) -> "LeaseRow":
    """What a standby watches."""
    from dispatcher.queue.sql.postgres import advisory, lease

    if config.dispatch.queue == ARVADOS:
        url = advisory.url_of(config.postgresql.connection)
        return advisory.LockRow(url, config.dispatch.lease_s)
    return lease.LeaseRow(config.dispatch.queue, config.dispatch.lease_s)


@asynccontextmanager
async def lead_arvados(config: Config) -> AsyncIterator[Lead | None]:
    """Raises Occupied while another has the lock. None if the config names no database."""
    if not may_have_standby(config):
        log.warning("with no PostgreSQL.Connection, nothing keeps a second dispatcher out")
        yield None
        return
    require_psycopg("PostgreSQL.Connection")
    from dispatcher.queue.sql.postgres import advisory

    url = advisory.url_of(config.postgresql.connection)
    lock = await advisory.AdvisoryLock.acquire(url, config.dispatch.lease_s)
    try:
        yield lock
    finally:
        await lock.give_up()
