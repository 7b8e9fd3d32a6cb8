"""What becomes of an attempt that a node has, and that the queue does not have as open."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import structlog

from dispatcher.model.container import Attempt, Container
from dispatcher.model.resources import Resources
from dispatcher.scheduler.attempts import Attempts
from dispatcher.scheduler.protocols import Queue
from dispatcher.worker.context import Context
from dispatcher.worker.run import Run, Stage

log = structlog.get_logger()
NAMES_SHOWN = 3


class Callbacks(NamedTuple):
    """The scheduler's methods of these names."""

    need: Callable[[Container], Resources]
    reconsider: Callable[[str], None]
    types_changed: Callable[[], None]


class Adopter:
    """Ends each unknown attempt, and lets its container start nowhere else until that is over.

    That is right when the queue knows of every start. A queue that was restored from a backup
    does not, and neither does Arvados's, so each has a subclass that adopts such attempts.
    """

    def __init__(
        self, queue: Queue, context: Context, attempts: Attempts, scheduler: Callbacks
    ) -> None:
        self.unknown: Counter[str] = Counter()
        """By container: unknown attempts that are neither adopted nor over."""
        self._queue = queue
        self._context = context
        self._attempts = attempts
        self._scheduler = scheduler

    @property
    def why_stopped(self) -> str | None:
        """Why nothing at all may start yet."""
        return None

    @property
    def orphans(self) -> Collection[str]:
        """The containers that may be running on an instance that has not said so yet."""
        return ()

    def start(self) -> None:
        """The pool has begun to list and to probe."""

    def note(self, container: Container) -> None:
        """Called with each change to a container."""

    def status(self, uuid: str) -> str | None:
        return "waiting for an earlier attempt to end" if uuid in self.unknown else None

    def receive(self, run: Run) -> None:
        self._evict(run)

    async def finish(self, uuid: str, attempt: Attempt) -> None:
        """Store the result of an attempt that an earlier dispatcher began."""
        await self._queue.finish(uuid, attempt)

    async def _adopt(self, run: Run, container: Container) -> bool:
        """Store it as this container's attempt, unless the container has ended."""
        worker, need = run.worker, self._scheduler.need(container)
        started_at = self._context.clock() - ((run.result and run.result.runtime_s) or 0)
        attempt = Attempt(
            id=run.attempt_id,
            cloud=worker.record.cloud,
            instance=worker.record.instance_id or "",
            instance_type=worker.instance_type.name,
            price=worker.record.price * need.share_of(worker.instance_type.size),
            locked_at=started_at,
            started_at=started_at,
            reason="it was found there",
        )
        if adopted := await self._attempts.adopt(run, container, attempt, self.finish):
            log.info("adopted an attempt", container=container.uuid, instance=attempt.instance)
            run.allot(need)
        return adopted

    def _evict(self, run: Run) -> None:
        self.unknown[run.container_uuid] += 1
        if run.stage is not Stage.OVER:
            instance = run.worker.record.instance_id
            log.warning(
                "ending an unknown attempt", container=run.container_uuid, instance=instance
            )
        run.kill()
        self._context.tasks.spawn(self._forget_once_over(run))

    async def _forget_once_over(self, run: Run) -> None:
        await run.wait()
        self._settled(run.container_uuid)
        await run.release()

    def _settled(self, uuid: str) -> None:
        self.unknown -= Counter([uuid])
        self._scheduler.reconsider(uuid)


def some_of(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
