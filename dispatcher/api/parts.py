"""The parts of the service that routes speak to with our own queue. `core` suits either."""

from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from dispatcher.config.schema import Config
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.storage.logs import Logs
from dispatcher.worker.pool import Pool


@dataclass(frozen=True, slots=True)
class Parts:
    config: Callable[[], Config]
    queue: SqlQueue
    scheduler: Scheduler
    pool: Pool
    logs: Logs


PARTS = web.AppKey("parts", Parts)
