"""Status reads. Those that need the database share a transaction, as writes do."""

from collections.abc import Sequence

from aiohttp import web

from dispatcher.model.container import Container
from dispatcher.queue.batcher import Batcher
from dispatcher.queue.sql.queue import SqlQueue


class Lookups:
    def __init__(self, queue: SqlQueue) -> None:
        self._queue = queue
        self._batcher = Batcher(self._read)

    async def get(self, uuid: str) -> Container:
        if uuid not in self._queue.unfinished:
            stored: Container | None = await self._batcher.enqueue(uuid)
            if stored and stored.state.final:
                return stored
        return await self._queue.get(uuid)

    async def _read(self, uuids: Sequence[str]) -> list[Container | None]:
        found = await self._queue.history.by_uuid(uuids)
        return [found.get(uuid) for uuid in uuids]


LOOKUPS = web.AppKey("lookups", Lookups)
