"""Sees each attempt through: lock, start, wait, collect, store, and only then forget."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

import structlog

from dispatcher.config.schema import Config
from dispatcher.model.container import Attempt, Container, Outcome, Result, Spec
from dispatcher.model.copies import changed
from dispatcher.model.cores import Cores
from dispatcher.model.resources import Resources
from dispatcher.model.stats import Samples
from dispatcher.queue.protocol import Queue
from dispatcher.scheduler.log_collection import collect_logs
from dispatcher.scheduler.secrets import with_secrets
from dispatcher.scheduler.staging.stager import Stager
from dispatcher.storage.logs import Logs
from dispatcher.worker.context import Context
from dispatcher.worker.node import Job
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.worker import Worker

log = structlog.get_logger()

MARK_RUNNING_AFTER_S = 0.05
"""A shorter attempt stores its start with its result, and so holds up no other's lock."""


class Attempts:
    def __init__(
        self,
        queue: Queue,
        logs: Logs,
        stager: Stager,
        context: Context,
        on_settled: Callable[[str], None],
    ) -> None:
        self._queue = queue
        self._logs = logs
        self._stager = stager
        self._context = context
        self._on_settled = on_settled
        self.by_container: dict[str, Run] = {}
        self.by_id: dict[str, Run] = {}
        self.strangers: Counter[str] = Counter()
        """By container: attempts that the queue does not know, and that are not yet over."""
        self.time_to_start_s = Samples()
        self.surveyed = asyncio.Event()
        """Clear after a restore, until every instance is probed or gone."""
        self._settling: dict[str, asyncio.Event] = {}

    def begin(
        self,
        container: Container,
        spec: Spec,
        worker: Worker,
        need: Resources,
        config: Config,
        reason: str,
        bound: Cores = (),
    ) -> None:
        """`spec` is the container's, but perhaps with its image pinned."""
        assert worker.record.instance_id is not None
        share = need.share_of(worker.instance_type.size)
        attempt = Attempt(
            id=self._context.random_hex(24),
            cloud=worker.record.cloud,
            instance=worker.record.instance_id,
            instance_type=worker.instance_type.name,
            price=worker.record.price * share,
            share=share,
            locked_at=self._context.clock(),
            reason=reason,
            cores=bound,
        )
        job = Job(
            attempt_id=attempt.id,
            attempt_number=len(container.attempts) + 1,
            container_uuid=container.uuid,
            spec=spec,
            owner=container.owner,
            engine=config.containers.runtime_engine or "",
            kill_grace_s=config.dispatch.kill_grace_s,
            stdin_timeout_s=config.dispatch.stdin_timeout_s,
            cores=bound,
        )
        run = worker.add_run(attempt.id, container.uuid, need, Stage.RESERVED)
        if bound:
            run.allot(need, bound)
        tracked = self._track(run, container, attempt)
        self._context.tasks.spawn(self._start_and_follow(tracked, container, job, config))

    def resume(self, run: Run, container: Container, attempt: Attempt) -> None:
        self._context.tasks.spawn(self._adopt(self._track(run, container, attempt)))

    async def take_over(self, run: Run, container: Container, need: Resources) -> bool:
        """Store an attempt that was found on a node as this container's, unless that has ended."""
        worker = run.worker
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
        tracked = self._track(run, container, attempt)
        if not await self._context.until_stored(
            partial(self._queue.adopt, container.uuid, attempt)
        ):
            self._untrack(run)
            return False
        log.info("adopted an attempt", container=container.uuid, instance=attempt.instance)
        run.allot(need)
        self._context.tasks.spawn(self._adopt(tracked))
        return True

    async def until_settled(self, uuid: str) -> None:
        """Wait for the end of the attempt that this container has open."""
        await self._settling.setdefault(uuid, asyncio.Event()).wait()

    def stranger_left(self, uuid: str) -> None:
        self.strangers -= Counter([uuid])
        self._on_settled(uuid)

    def evict(self, run: Run) -> None:
        """End an attempt that is not ours. Its container starts nowhere else meanwhile."""
        self.strangers[run.container_uuid] += 1
        if run.stage is not Stage.OVER:
            instance = run.worker.record.instance_id
            log.warning(
                "ending an unknown attempt", container=run.container_uuid, instance=instance
            )
        run.kill()
        self._context.tasks.spawn(self._see_off(run))

    def _track(self, run: Run, container: Container, attempt: Attempt) -> "_Tracked":
        self.by_container[container.uuid] = self.by_id[attempt.id] = run
        tracked = _Tracked(run, container, attempt)
        run.when_running(partial(self._note_start, tracked, container.created_at))
        return tracked

    def _note_start(self, tracked: "_Tracked", created_at: float) -> None:
        run, started_at = tracked.run, self._context.clock()
        tracked.started_at = started_at
        self.time_to_start_s.observe(started_at - created_at)
        tracked.marking = self._context.tasks.call_later(
            MARK_RUNNING_AFTER_S, partial(self._mark_running, run, started_at)
        )

    def _mark_running(self, run: Run, started_at: float) -> None:
        write = partial(self._queue.mark_running, run.container_uuid, run.attempt_id, started_at)
        self._context.tasks.spawn(self._context.until_stored(write))

    async def _start_and_follow(
        self, tracked: "_Tracked", container: Container, job: Job, config: Config
    ) -> None:
        run = tracked.run
        if await self._context.until_stored(partial(self._queue.lock, container, tracked.attempt)):
            if job.spec.secrets:
                job = await with_secrets(job, run, config)
            # Its exit may be heard before the start's reply, so the reply is not waited for.
            if job.spec.inputs and run.stage is Stage.RESERVED:
                start = partial(run.start, job)
                self._context.tasks.spawn(self._stager.start_with_inputs(run, container, start))
            else:
                self._context.tasks.spawn(run.start(job))
        else:
            run.end(None)
        await self._follow(tracked)

    async def _adopt(self, tracked: "_Tracked") -> None:
        tracked.inherited = True
        if tracked.container.spec.outputs:
            await self._stager.discard_drafts(tracked.run, tracked.container)
        await self._follow(tracked)

    async def _follow(self, tracked: "_Tracked") -> None:
        run, container, uuid = tracked.run, tracked.container, tracked.container.uuid
        result = await run.wait()
        if result is None:
            await self._context.until_stored(partial(self._queue.unlock, uuid, run.attempt_id))
        else:
            started_at, finished_at = _times(tracked, result, self._context.clock())
            result = await collect_logs(run, result, self._logs, self._context)
            if container.spec.outputs and not self._queue.will_retry(container, result):
                result = await self._stager.with_outputs(run, container, result)
            attempt = changed(
                tracked.attempt, started_at=started_at, finished_at=finished_at, result=result
            )
            finish = self._queue.finish
            if result.outcome in (Outcome.LOST, Outcome.PREEMPTED) and tracked.inherited:
                # What a backup has as open may have ended long ago, and been tried again.
                await self.surveyed.wait()
                if uuid in self._settling:
                    finish = self._queue.supersede
            await self._context.until_stored(partial(finish, uuid, attempt))
            (log.debug if result.outcome is Outcome.EXITED else log.info)(
                "attempt ended",
                container=uuid,
                instance=attempt.instance,
                outcome=result.outcome,
                message=result.message,
            )
        if tracked.marking:
            tracked.marking.cancel()
        self._untrack(run)
        await run.release()

    def _untrack(self, run: Run) -> None:
        uuid = run.container_uuid
        del self.by_container[uuid], self.by_id[run.attempt_id]
        if settled := self._settling.pop(uuid, None):
            settled.set()
        self._on_settled(uuid)

    async def _see_off(self, run: Run) -> None:
        await run.wait()
        self.stranger_left(run.container_uuid)
        await run.release()


class _Tracked:
    __slots__ = ("attempt", "container", "inherited", "marking", "run", "started_at")

    def __init__(self, run: Run, container: Container, attempt: Attempt) -> None:
        self.run = run
        self.container = container
        self.attempt = attempt
        self.started_at = attempt.started_at
        self.inherited = False
        self.marking: asyncio.TimerHandle | None = None


def _times(tracked: _Tracked, result: Result, heard_at: float) -> tuple[float | None, float]:
    """We may hear of an exit long after it: the node's measure of the runtime corrects for that."""
    if result.runtime_s is None:
        return tracked.started_at, heard_at
    latest_start = max(tracked.attempt.locked_at, heard_at - result.runtime_s)
    started_at = tracked.started_at or latest_start
    if tracked.inherited and tracked.attempt.started_at is None:
        # Its start died with the last dispatcher, and we noted only when we found it running.
        started_at = min(started_at, latest_start)
    return started_at, min(heard_at, started_at + result.runtime_s)
