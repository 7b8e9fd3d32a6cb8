"""After a restore the nodes know more than the queue: hold back all starts, and believe them."""

import asyncio
from collections.abc import Callable
from functools import partial

import structlog

from dispatcher.config.sections.cloud import LOOPBACK, STATIC
from dispatcher.model.container import Container
from dispatcher.model.resources import Resources
from dispatcher.queue.protocol import Queue, Restoration
from dispatcher.scheduler.attempts import Attempts
from dispatcher.scheduler.log_collection import collect_logs
from dispatcher.scheduler.status import some_of
from dispatcher.storage.logs import Logs
from dispatcher.worker.fleet import Fleet
from dispatcher.worker.lister import USUAL_LAG_S
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.timing import now

log = structlog.get_logger()
LOOK_GAP_S = 0.25


class Recovery:
    def __init__(
        self,
        queue: Queue,
        pool: Pool,
        logs: Logs,
        attempts: Attempts,
        need: Callable[[Container], Resources],
    ) -> None:
        self._queue = queue
        self._pool = pool
        self._logs = logs
        self._attempts = attempts
        self._need = need
        self._context = pool.context
        self._undecided = 0
        self._awaited: list[str] = []
        if queue.restoration is not Restoration.UNSURVEYED:
            attempts.surveyed.set()

    @property
    def holding(self) -> bool:
        return not self._attempts.surveyed.is_set()

    @property
    def status(self) -> str:
        return (
            "the queue was restored, so nothing starts until every instance is probed or gone: "
            f"waiting for {some_of(self._awaited) or 'the clouds'}"
        )

    def start(self, on_release: Callable[[], None]) -> None:
        if self.holding:
            log.warning("the queue was restored; nothing starts until every instance is probed")
            self._context.tasks.spawn(self._survey(on_release))

    def receive(self, run: Run) -> None:
        """Deal with an attempt that the queue does not have as open."""
        if self._queue.restoration is Restoration.NEVER:
            self._attempts.evict(run)
            return
        self._attempts.strangers[run.container_uuid] += 1
        self._undecided += 1
        self._context.tasks.spawn(self._decide(run))

    async def _survey(self, on_release: Callable[[], None]) -> None:
        # A VM that was bought just before the restore is in neither the backup nor early listings.
        caught_up_at = now() + USUAL_LAG_S
        lagging = [
            f
            for f in self._pool.fleets.values()
            if f.cloud.settings.driver not in (LOOPBACK, STATIC)
        ]
        for fleet in lagging:
            self._context.tasks.spawn(_list_once_caught_up(fleet))
        while awaited := self._unheard() or [
            f"a later listing of cloud {fleet.cloud.name}, in case the first lagged"
            for fleet in lagging
            if fleet.lister.listed_as_of < caught_up_at
        ]:
            self._awaited = awaited
            await asyncio.sleep(LOOK_GAP_S)
        self._attempts.surveyed.set()
        on_release()
        log.info("every instance is probed or gone; starts resume")
        # Were we to die with an adoption unstored, our successor would have to look again.
        while self._undecided:
            await asyncio.sleep(LOOK_GAP_S)
        await self._context.until_stored(self._queue.note_surveyed)

    def _unheard(self) -> list[str]:
        unheard = []
        for fleet in self._pool.fleets.values():
            if not fleet.lister.has_listed:
                unheard.append(f"a listing of cloud {fleet.cloud.name}")
            for worker in fleet.workers.values():
                record = worker.record
                # An owned machine may be at work under a lease that the backup lacks.
                if worker.answered_at is None and (record.instance_id or record.owned):
                    unheard.append(f"instance {record.instance_id or record.instance_type}")
        return unheard

    async def _decide(self, run: Run) -> None:
        uuid, attempts = run.container_uuid, self._attempts
        known = await self._context.until_stored(partial(self._queue.has, uuid))
        container = await self._claimant(run) if known else None
        adopted = container and await attempts.take_over(run, container, self._need(container))
        self._undecided -= 1
        if not known:
            await self._let_finish(run)
        elif not adopted:
            attempts.evict(run)
        attempts.stranger_left(uuid)

    async def _claimant(self, run: Run) -> Container | None:
        """Its container, once that has no other attempt open. None if it has no use for this."""
        uuid = run.container_uuid
        while container := self._queue.unfinished.get(uuid):
            if any(attempt.id == run.attempt_id for attempt in container.attempts):
                return None
            other = self._attempts.by_container.get(uuid)
            if other is None:
                return container
            if not self.holding and Stage.OVER not in (run.stage, other.stage):
                return None  # Its instance was listed too late, and both are running.
            await self._attempts.until_settled(uuid)
        return None

    async def _let_finish(self, run: Run) -> None:
        note = log.bind(
            container=run.container_uuid,
            attempt=run.attempt_id,
            instance=run.worker.record.instance_id,
        )
        note.warning("a container that the backup lacks is left to finish")
        if result := await run.wait():
            await collect_logs(run, result, self._logs, self._context)
            note.warning(
                "a container that the backup lacks has ended",
                outcome=result.outcome,
                exit_code=result.exit_code,
            )
        await run.release()


async def _list_once_caught_up(fleet: Fleet) -> None:
    await asyncio.sleep(USUAL_LAG_S + LOOK_GAP_S)
    await fleet.lister.list_now()
