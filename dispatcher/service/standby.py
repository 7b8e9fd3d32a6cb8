"""While another leads, or our queue cannot be had, we answer 503, and watch the lease."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack

import structlog
from aiohttp import web

from dispatcher.api.auth import Authenticator
from dispatcher.api.errors import error_reply
from dispatcher.config.schema import Config
from dispatcher.model.errors import StorageError
from dispatcher.service import systemd
from dispatcher.service.leadership import leaders_seat
from dispatcher.service.listener import listen

log = structlog.get_logger()

POLL_INTERVAL_S = 0.25


class Standby:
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
        row = leaders_seat(self._config())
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
