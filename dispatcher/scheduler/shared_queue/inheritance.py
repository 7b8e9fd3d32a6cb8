"""A shared queue does not say where its containers run, so the nodes are asked.

A container that is Locked or Running, and that we do not follow, is an *orphan*. It is adopted
when a probe finds its runner, and released when no instance can have one.
"""

import asyncio
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from ipaddress import ip_address
from typing import NamedTuple

import structlog

from dispatcher.config.schema import Config
from dispatcher.model.container import Container, State
from dispatcher.model.resources import Resources
from dispatcher.queue.protocol import SharedQueue
from dispatcher.scheduler.attempts import Attempts
from dispatcher.scheduler.status import some_of
from dispatcher.worker.lister import USUAL_LAG_S
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.timing import Alarm, now
from dispatcher.worker.worker import Worker

log = structlog.get_logger()
LOOK_GAP_S = 0.25
ORPHANS_LOOKED_AT_PER_S = 200


class Inheritance:
    def __init__(
        self,
        queue: SharedQueue,
        pool: Pool,
        attempts: Attempts,
        need: Callable[[Container], Resources],
        config: Callable[[], Config],
    ) -> None:
        self._queue = queue
        self._pool = pool
        self._attempts = attempts
        self._need = need
        self._config = config
        self._context = pool.context
        self._alarm = Alarm()
        self.orphans: dict[str, float] = {}
        """By uuid: since when."""
        self._releasing: set[str] = set()

    def start(self) -> None:
        self._context.tasks.spawn(self._watch_orphans())

    def note(self, container: Container) -> None:
        """Call with each change to a container."""
        taken = container.state in (State.LOCKED, State.RUNNING)
        if taken and container.uuid not in self._attempts.by_container:
            self.orphans.setdefault(container.uuid, now())
            self._alarm.ring()
        else:
            self.orphans.pop(container.uuid, None)

    def status(self, uuid: str) -> str:
        awaited = some_of(list(self._unheard(uuid))) or "the queue"
        return f"looking for a runner that an earlier dispatcher started: waiting for {awaited}"

    def receive(self, run: Run) -> None:
        """Deal with a runner that we did not start."""
        self._attempts.strangers[run.container_uuid] += 1
        self._context.tasks.spawn(self._decide(run))

    async def _decide(self, run: Run) -> None:
        """Only the server's word, taken after the runner was seen, may end it."""
        uuid, attempts = run.container_uuid, self._attempts
        while run.stage is not Stage.OVER:
            state = await self._context.until_stored(partial(self._queue.state_of, uuid))
            has_rival = uuid in attempts.by_container
            if state is not State.RUNNING and (state is not State.LOCKED or has_rival):
                break
            claimant = None if has_rival else self._queue.unfinished.get(uuid)
            if claimant and await attempts.take_over(run, claimant, self._need(claimant)):
                attempts.stranger_left(uuid)
                return
            # Another token has locked it, or we cannot tell which of two runners is at work.
            await asyncio.sleep(run.worker.settings.probe_interval_s)
        attempts.evict(run)
        attempts.stranger_left(uuid)

    async def _watch_orphans(self) -> None:
        while True:
            # A look may walk the fleet for each orphan.
            gap_s = max(LOOK_GAP_S, len(self.orphans) / ORPHANS_LOOKED_AT_PER_S)
            await (asyncio.sleep(gap_s) if self.orphans else self._alarm.sleep())
            for uuid in self.orphans:
                if uuid not in self._releasing and self._is_due(uuid):
                    self._releasing.add(uuid)
                    self._context.tasks.spawn(self._release(uuid))

    async def _release(self, uuid: str) -> None:
        """In a task of its own, so that one that the server will not let go holds up no other."""
        await self._context.until_stored(partial(self._release_if_due, uuid))
        self._releasing.remove(uuid)

    async def _release_if_due(self, uuid: str) -> None:
        if self._is_due(uuid):
            state, proven = self._queue.unfinished[uuid].state, not any(self._unheard(uuid))
            why = "no instance has its runner" if proven else "StaleLockTimeout has passed"
            log.info("releasing a container", container=uuid, state=state, reason=why)
            await self._queue.release(uuid, proven=proven)

    def _is_due(self, uuid: str) -> bool:
        if uuid not in self.orphans or uuid in self._attempts.strangers:
            return False
        stale = now() - self.orphans[uuid] >= self._config().containers.stale_lock_timeout_s
        locked = self._queue.unfinished[uuid].state is State.LOCKED
        return (stale and locked) or not any(self._unheard(uuid))

    def _unheard(self, uuid: str) -> Iterator[str]:
        """What may still turn up the runner of an orphan. Lazy, since one is reason to wait."""
        since, host = self.orphans[uuid], self._queue.host_of(uuid)
        for fleet in self._pool.fleets.values():
            # Listings lag, and the last start of our predecessor may still be on its way.
            settled_at = since + min(USUAL_LAG_S, fleet.cloud.settings.sync_interval_s)
            if fleet.lister.listed_as_of < settled_at:
                yield f"a listing of cloud {fleet.cloud.name}"
            for instance_id, worker in fleet.by_id.items():
                awaited = worker.inherited and (worker.answered_at or 0) < settled_at
                if awaited and _may_be_at(worker, host):
                    yield f"instance {instance_id}"


def _may_be_at(worker: Worker, host: str | None) -> bool:
    """One VM may have a name and several kinds of address, so only like is compared with like."""
    endpoint = worker.instance.endpoint if worker.instance else None
    ours, theirs = endpoint and _address(endpoint.host), host and _address(host)
    return not (ours and theirs) or ours.kind != theirs.kind or ours.value == theirs.value


class _Address(NamedTuple):
    kind: tuple[int, bool]
    value: int


@lru_cache(maxsize=2**14)
def _address(host: str) -> _Address | None:
    """None if it does not tell one machine from another."""
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return None if ip.is_loopback else _Address((ip.version, ip.is_global), int(ip))
