"""Who leads, and what the others do meanwhile.

The leader holds our lease, Arvados's advisory lock, or else the lock of the state directory.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Protocol

import structlog
from aiohttp import web

from dispatcher.api.auth import Authenticator
from dispatcher.api.errors import error_reply
from dispatcher.config.schema import Config
from dispatcher.config.sections.queue import ARVADOS, SQLITE
from dispatcher.model.errors import StorageError
from dispatcher.queue.sql.database import require_psycopg
from dispatcher.service import systemd
from dispatcher.service.listener import listen

if TYPE_CHECKING:
    from dispatcher.queue.sql.postgres.lease import LeaseRow

log = structlog.get_logger()


POLL_INTERVAL_S = 0.25


class Lead(Protocol):
    def require_lead(self) -> None:
        """Raises Deposed."""

    def when_deposed(self, listener: Callable[[], None]) -> None: ...


def may_have_standby(config: Config) -> bool:
    """Whether a PostgreSQL server decides, rather than the state directory's lock."""
    if config.dispatch.queue == ARVADOS:
        return any(config.postgresql.connection.values())
    return config.dispatch.queue != SQLITE


def _lease_row(config: Config) -> "LeaseRow":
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


class Standby:
    """Answers 503 and watches the lease, while another leads or the queue cannot be reached."""

    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._listener = AsyncExitStack()
        self._url = ""
        self._reason = ""

    async def begin(self, reason: str) -> None:
        if not self._url:
            config = self._config
            authenticator = Authenticator(
                lambda: config().management_token, lambda: config().dispatch.users
            )
            app = web.Application(middlewares=[authenticator.authenticate])
            app.router.add_route("*", "/{path:.*}", self._refuse)
            self._url = await self._listener.enter_async_context(listen(app, self._config()))
        self._explain(reason)

    async def end(self) -> None:
        """Frees the address."""
        self._url = self._reason = ""
        await self._listener.aclose()

    async def until_vacant(self) -> None:
        row = _lease_row(self._config())
        try:
            while True:
                await asyncio.sleep(POLL_INTERVAL_S)
                try:
                    if not await row.is_held():
                        return
                    self._explain(row.occupied)
                except StorageError as error:
                    self._explain(str(error))
        finally:
            row.close()

    def _explain(self, reason: str) -> None:
        if reason != self._reason:
            self._reason = reason
            log.info("standing by", url=self._url, reason=reason)
            systemd.notify(f"READY=1\nSTATUS=Standing by: {reason}")

    async def _refuse(self, request: web.Request) -> web.Response:
        reply = error_reply(503, f"this dispatcher is standing by: {self._reason}")
        reply.headers["Retry-After"] = "1"
        reply.force_close()
        return reply
