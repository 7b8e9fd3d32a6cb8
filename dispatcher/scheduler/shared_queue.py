"""What only a queue that others write to needs, such as Arvados's."""

import asyncio
import math
import sys
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from ipaddress import ip_address
from typing import NamedTuple, Protocol

import structlog

from dispatcher.config.schema import Config
from dispatcher.model.container import Container, State
from dispatcher.scheduler.adoption import Adopter, Callbacks, some_of
from dispatcher.scheduler.attempts import Attempts
from dispatcher.scheduler.policy.fit import EligibleTypes
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.protocols import Feature, Queue
from dispatcher.worker.lister import USUAL_LAG_S
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.timing import Alarm, now
from dispatcher.worker.worker import Worker

log = structlog.get_logger()
LOOK_GAP_S = 0.25
ORPHANS_LOOKED_AT_PER_S = 200
COOL_OFFS_UNTIL_LIFTED = 10
LOOKS_IN_A_COOL_OFF = 20


class SharedQueue(Queue, Protocol):
    """A server's queue, which runners write to as well, and which stores none of our attempts.

    So a container may be Locked or Running with no open attempt, and `adopt` takes just those.
    """

    @property
    def last_503_at(self) -> float | None:
        """When the server last said that it is overloaded, on the event loop's clock."""

    def host_of(self, uuid: str) -> str | None:
        """Where the runner of a Running container said that it is."""

    async def state_of(self, uuid: str) -> State | None:
        """As the server has it now. None if it has no such container."""

    async def release(self, uuid: str, *, proven: bool) -> None:
        """Unlock one with no open attempt. If it is Running, cancel it only if proven dead."""


class OrphanAdopter(Adopter):
    """A shared queue does not say where its containers run, so the nodes are asked.

    A container that is Locked or Running, and that we do not follow, is an *orphan*. It is
    adopted when a probe finds its runner, and released when no instance can have one.
    """

    _queue: SharedQueue

    def __init__(
        self,
        queue: SharedQueue,
        pool: Pool,
        attempts: Attempts,
        scheduler: Callbacks,
        config: Callable[[], Config],
    ) -> None:
        super().__init__(queue, pool.context, attempts, scheduler)
        self._pool = pool
        self._config = config
        self._alarm = Alarm()
        self._orphans: dict[str, float] = {}
        """By uuid: since when."""
        self._releasing: set[str] = set()

    @property
    def orphans(self) -> Collection[str]:
        return self._orphans

    def start(self) -> None:
        self._context.tasks.spawn(self._watch_orphans())

    def note(self, container: Container) -> None:
        taken = container.state in (State.LOCKED, State.RUNNING)
        if taken and container.uuid not in self._attempts.by_container:
            self._orphans.setdefault(container.uuid, now())
            self._alarm.ring()
        else:
            self._orphans.pop(container.uuid, None)

    def status(self, uuid: str) -> str | None:
        if uuid not in self._orphans:
            return super().status(uuid)
        awaited = some_of(list(self._unheard(uuid))) or "the queue"
        return f"looking for a runner that an earlier dispatcher started: waiting for {awaited}"

    def receive(self, run: Run) -> None:
        self.unknown[run.container_uuid] += 1
        self._context.tasks.spawn(self._decide(run))

    async def _decide(self, run: Run) -> None:
        """Only the server's word, taken after the runner was seen, may end it."""
        uuid, attempts = run.container_uuid, self._attempts
        while run.stage is not Stage.OVER:
            state = await self._context.until_stored(partial(self._queue.state_of, uuid))
            has_rival = uuid in attempts.by_container
            if state is not State.RUNNING and (state is not State.LOCKED or has_rival):
                break
            container = None if has_rival else self._queue.unfinished.get(uuid)
            if container and await self._adopt(run, container):
                self._settled(uuid)
                return
            # Another token has locked it, or we cannot tell which of two runners is at work.
            await asyncio.sleep(run.worker.settings.probe_interval_s)
        self._evict(run)
        self._settled(uuid)

    async def _watch_orphans(self) -> None:
        while True:
            # A look may walk the fleet for each orphan.
            gap_s = max(LOOK_GAP_S, len(self._orphans) / ORPHANS_LOOKED_AT_PER_S)
            await (asyncio.sleep(gap_s) if self._orphans else self._alarm.sleep())
            for uuid in self._orphans:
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
        if uuid not in self._orphans or uuid in self.unknown:
            return False
        stale = now() - self._orphans[uuid] >= self._config().containers.stale_lock_timeout_s
        locked = self._queue.unfinished[uuid].state is State.LOCKED
        return (stale and locked) or not any(self._unheard(uuid))

    def _unheard(self, uuid: str) -> Iterator[str]:
        """What may still turn up the runner of an orphan. Lazy, since one is reason to wait."""
        since, host = self._orphans[uuid], self._queue.host_of(uuid)
        for cloud, settings in self._config().clouds.items():
            # Listings lag, and the last start of our predecessor may still be on its way.
            settled_at = since + min(USUAL_LAG_S, settings.sync_interval_s)
            if self._pool.listed_as_of(cloud) < settled_at:
                yield f"a listing of cloud {cloud}"
            for worker in self._pool.workers_in(cloud):
                awaited = worker.inherited and (worker.answered_at or 0) < settled_at
                if awaited and worker.record.instance_id and _may_be_at(worker, host):
                    yield f"instance {worker.record.instance_id}"


class ServerLimits(Feature):
    """Runs fewer containers after the server's 503, and keeps room for workflows' children."""

    def __init__(
        self, queue: SharedQueue, pool: Pool, attempts: Attempts, adopter: Adopter
    ) -> None:
        self.containers = 0
        """How many may run at once, after a 503. 0 is no limit."""
        self._queue = queue
        self._pool = pool
        self._runs = attempts.by_container
        self._adopter = adopter
        self._last_503_at = -math.inf

    def configure(self, config: Config, types: EligibleTypes, paused: str | None) -> None:
        self._cool_off_s = config.dispatch.cool_off_s
        self._settings = config.containers.cloud_vms

    def before_passes(self) -> float:
        last_503_at = self._queue.last_503_at
        if last_503_at is not None and last_503_at > self._last_503_at:
            self._last_503_at, self.containers = last_503_at, max(1, len(self._active()) - 1)
        quiet_s = now() - self._last_503_at
        if quiet_s >= COOL_OFFS_UNTIL_LIFTED * self._cool_off_s:
            self.containers = 0
        elif quiet_s >= self._cool_off_s:
            self.containers = max(self.containers, _a_step_above(len(self._active())))
        return self._cool_off_s / LOOKS_IN_A_COOL_OFF if self.containers else math.inf

    def restrict(self, market: Market) -> None:
        active, unfinished = self._active(), self._queue.unfinished
        supervisors = sum(
            uuid in unfinished and unfinished[uuid].spec.supervisor for uuid in active
        )
        market.allowance.containers = (self.containers or sys.maxsize) - len(active)
        market.allowance.supervisors = self._most_supervisors(len(active)) - supervisors

    def _active(self) -> set[str]:
        """The containers that have a runner, or may have."""
        running = (uuid for uuid, run in self._runs.items() if run.stage is not Stage.OVER)
        return {*self._adopter.orphans, *running}

    def _most_supervisors(self, active: int) -> int:
        """A supervisor waits for its children, so it must never hold the last of the room."""
        settings = self._settings
        if not settings.supervisor_fraction:
            return sys.maxsize
        room = self._pool.most_instances()
        if settings.initial_quota_estimate:
            room = min(room, max(settings.initial_quota_estimate, _a_step_above(active)))
        return max(1, math.floor(min(room, self.containers or room) * settings.supervisor_fraction))


def _a_step_above(count: int) -> int:
    return count * 11 // 10 + 1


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
