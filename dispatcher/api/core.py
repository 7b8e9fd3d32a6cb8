"""The parts of the service that routes speak to."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web

from dispatcher.config.schema import Config
from dispatcher.model.problem import Problem, Trouble
from dispatcher.queue.protocol import Queue, SharedQueue
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.storage.logs import Logs
from dispatcher.worker.pool import Pool


class Cluster(SharedQueue, Protocol):
    """What Arvados's queue knows beyond a Container."""

    @property
    def problem(self) -> str | None: ...

    def record(self, uuid: str) -> Mapping[str, Any] | None: ...

    def first_seen_at(self, uuid: str) -> float | None: ...


@dataclass(frozen=True, slots=True)
class Core:
    """What routes may use with either queue, ours or Arvados's."""

    config: Callable[[], Config]
    """Gives the config in force, which a reload replaces."""
    queue: Queue
    scheduler: Scheduler
    pool: Pool
    kill: Callable[[str, str], Awaitable[object]]
    """Takes the uuid of a container that is on an instance, and a reason."""
    cluster: Cluster | None = None

    def failures(self) -> list[Problem]:
        """The problems that fail the health check."""
        outage = self.cluster.problem if self.cluster else None
        found = [Problem(Trouble.QUEUE_UNREACHABLE, outage)] if outage else []
        return found + self.scheduler.problems()


CORE = web.AppKey("core", Core)


@dataclass(frozen=True, slots=True)
class Parts(Core):
    """`Core`, for the routes that exist only with our own queue."""

    queue: SqlQueue
    logs: Logs = field(kw_only=True)


PARTS = web.AppKey("parts", Parts)
