"""What every dispatcher is made of, whichever queue it serves."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

import asyncssh
from aiohttp import web

from dispatcher.api.auth import AUTHENTICATOR
from dispatcher.config.schema import Config
from dispatcher.drivers.protocol import Driver
from dispatcher.drivers.registry import open_driver
from dispatcher.model.errors import Deposed, DispatchError
from dispatcher.scheduler.assembly import Scheduling
from dispatcher.service import startup_checks, state_dir
from dispatcher.service.leadership import Lead, may_have_standby
from dispatcher.service.listener import listen
from dispatcher.service.startup_checks import check_change, check_config
from dispatcher.storage.logs import FileLogs
from dispatcher.worker.context import Records
from dispatcher.worker.node import Connect
from dispatcher.worker.pool import Pool
from dispatcher.worker.ssh.keys import load_or_create_key

WIND_DOWN_S = 600.0


class BaseService(ABC):
    """Runs within `async with`. Leaving it stops the dispatcher, and leaves containers running.

    If it may have a standby, entering it raises Occupied while another leads.
    """

    url: str
    epoch: int
    app: web.Application
    pool: Pool
    scheduling: Scheduling[Any]

    def __init__(
        self,
        config: Config,
        before_listening: Callable[[], Awaitable[None]] | None = None,
        on_delay: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """`on_delay` is told why, each time that the start must wait for a queue's server."""
        self.config = config
        self._on_delay = on_delay
        self._before_listening = before_listening
        self._generated_token = ""
        self._rng = random.SystemRandom()
        self._stack = AsyncExitStack()

    @property
    def token(self) -> str:
        return self.config.management_token or self._generated_token

    async def __aenter__(self) -> Self:
        config, directory = self.config, self.config.dispatch.state_dir
        check_config(config)
        async with AsyncExitStack() as stack:
            claim = state_dir.share if may_have_standby(config) else state_dir.lead
            stack.enter_context(claim(directory))
            if config.source is None and not config.management_token:
                self._generated_token = state_dir.generated_token(directory)
            await self._start(stack)
            if self._before_listening:
                await self._before_listening()
            self.pool.context.require_lead()
            self.url = await stack.enter_async_context(listen(self.app, config))
            stack.enter_context(state_dir.advertise(directory, self.url))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._stack:
            if self.scheduling.failure.done():
                # Not only after the listener, which gives its clients time.
                await self.pool.stop()

    def reconfigure(self, config: Config) -> None:
        """All or nothing: raises InvalidInput if it changes what only a restart can."""
        check_change(self.config, config)
        self.config = config
        self.scheduling.reconfigure(config)
        self.app[AUTHENTICATOR].disconnect_revoked()

    async def destroy_instances(self) -> None:
        try:
            async with asyncio.timeout(WIND_DOWN_S):
                await self.pool.wind_down()
        except TimeoutError:
            left = ", ".join(view.instance_id or "one on order" for view in self.pool.views())
            raise DispatchError(
                f"these instances are not confirmed gone: {left}; "
                "`crunch-dispatch purge` destroys what is left"
            ) from None

    @abstractmethod
    async def _start(self, stack: AsyncExitStack) -> None:
        """Take the lead, open the queue, make the pool, the scheduler and the app, and start."""

    def _make_pool(
        self,
        stack: AsyncExitStack,
        records: Records,
        connector: Callable[[asyncssh.SSHKey], Connect],
        lead: Lead,
    ) -> None:
        config = self.config
        threads = stack.enter_context(ThreadPoolExecutor(4, "logs"))
        self._logs = FileLogs(config.dispatch.state_dir / "logs", threads)
        drivers: dict[str, Driver] = {}
        for name in config.clouds:
            drivers[name] = open_driver(config, name)
            stack.push_async_callback(drivers[name].close)
        key = load_or_create_key(config)
        self.pool = Pool(
            config,
            drivers=drivers,
            records=records,
            connect=connector(key),
            public_key=key.export_public_key().decode().strip(),
            rng=self._rng,
            clock=time.time,
        )
        self.pool.context.require_lead = lead.require_lead
        lead.when_deposed(lambda: self.pool.context.tasks.call(lead.require_lead))
        stack.callback(self._free_the_directory_if_empty, records.instance_set_id)

    def _free_the_directory_if_empty(self, set_id: str) -> None:
        fleets = self.pool.fleets.values()
        if self.scheduling.failure.done() or not fleets:
            return
        if all(fleet.lister.has_listed and not fleet.workers for fleet in fleets):
            with suppress(Deposed):
                self.pool.context.require_lead()
                startup_checks.note_no_instances(self.config, set_id)
