"""Reads of one container: as it is now, or as it changes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from dispatcher.model.container import Container
from dispatcher.queue.batcher import Batcher
from dispatcher.queue.sql.queue import SqlQueue


class Lookups:
    """Reads a container. Reads that need the database share a transaction, as writes do."""

    def __init__(self, queue: SqlQueue) -> None:
        self._queue = queue
        self._batcher = Batcher(self._read)

    async def get(self, uuid: str) -> Container:
        if uuid not in self._queue.unfinished:
            stored: Container | None = await self._batcher.enqueue(uuid)
            if stored and stored.state.final:
                return stored
        return await self._queue.reader.get(uuid)

    async def _read(self, uuids: Sequence[str]) -> list[Container | None]:
        found = await self._queue.reader.history.by_uuid(uuids)
        return [found.get(uuid) for uuid in uuids]


LOOKUPS = web.AppKey("lookups", Lookups)


class Watch:
    container: Container
    """Always the latest that is durable."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.closed = False

    async def wait(self, timeout_s: float | None = None) -> None:
        """Return once there is a change that no earlier call returned for, or on timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.changed.wait()
        self.changed.clear()


class Watches:
    """Lets requests wait for a container to change.

    One subscription serves all watches, so a commit costs the same however many wait.
    """

    def __init__(self, queue: SqlQueue) -> None:
        self._queue = queue
        self._by_uuid: dict[str, set[Watch]] = {}
        self._unsubscribe: Callable[[], None] = lambda: None
        self._closed = False

    @asynccontextmanager
    async def open(self, uuid: str) -> AsyncIterator[Watch]:
        watch = Watch()
        watch.closed = self._closed
        if not self._by_uuid:
            self._unsubscribe = self._queue.subscribe(self._on_commit)
        self._by_uuid.setdefault(uuid, set()).add(watch)
        try:
            container = await self._queue.reader.get(uuid)
            # A commit that was heard during the read is at least as new as the read.
            if not hasattr(watch, "container"):
                watch.container = container
            yield watch
        finally:
            self._by_uuid[uuid].remove(watch)
            if not self._by_uuid[uuid]:
                del self._by_uuid[uuid]
            if not self._by_uuid:
                self._unsubscribe()

    def close(self) -> None:
        self._closed = True
        for watches in self._by_uuid.values():
            for watch in watches:
                watch.closed = True
                watch.changed.set()

    def _on_commit(self, containers: Sequence[Container]) -> None:
        for container in containers:
            for watch in self._by_uuid.get(container.uuid, ()):
                watch.container = container
                watch.changed.set()


WATCHES = web.AppKey("watches", Watches)
