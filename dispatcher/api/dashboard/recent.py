"""The recent past: VMs that are gone, and attempts that are over.

It is read from the database when someone first looks, and dropped when nobody has for a while.
So a dispatcher that is not watched pays nothing for it.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from dispatcher.api.core import Core
from dispatcher.model.container import Attempt, Container, Outcome, State
from dispatcher.model.errors import StorageError
from dispatcher.model.instance import InstanceRecord
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.queue.sql.queue import SqlQueue

SPAN_S_MAX = 86400
GONE_MAX = 2000
STAYS_MAX = 100
"""For each VM."""
RECALLED_MAX = 2000
_UNWATCHED_S = 600
_REREAD_S = 2.0


class Stay(NamedTuple):
    """An attempt's time on a VM."""

    start: float
    end: float | None
    uuid: str
    name: str
    ending: str

    @classmethod
    def of(cls, container: Container, attempt: Attempt) -> "Stay":
        result, spec = attempt.result, container.spec
        name = (f"{spec.name} [{spec.row}]".lstrip() if spec.row else spec.name)[:100]
        ending = "running" if result is None else result.outcome.value
        if result and result.outcome is Outcome.EXITED:
            ending = "failed" if result.exit_code else "succeeded"
        return cls(attempt.locked_at, attempt.finished_at, container.uuid, name, ending)


class Recent:
    _recalling: asyncio.Task[None]

    def __init__(self, core: Core) -> None:
        self._core = core
        self.gone: dict[str, InstanceRecord] = {}
        """By token, in the order in which they went."""
        self._stays: defaultdict[str, dict[str, Stay]] = defaultdict(dict)
        self._reading = asyncio.Lock()
        self._read_at = self._wanted_at = -float(_UNWATCHED_S)
        self._unsubscribe: Callable[[], None] | None = None

    @property
    def records(self) -> SqlRecords:
        records = self._core.pool.context.records
        assert isinstance(records, SqlRecords)
        return records

    @property
    def whole_since(self) -> float:
        """No VM that went after this is missing from `gone`."""
        return next(iter(self.gone.values())).gone_at or 0 if len(self.gone) >= GONE_MAX else 0

    def stays_on(self, instance_id: str | None) -> Iterable[Stay]:
        return self._stays.get(instance_id or "", {}).values()

    async def refresh(self, patience_s: float) -> None:
        """The first attempts may take longer than `patience_s` to read, and then come later."""
        self._wanted_at = time.monotonic()
        if self._unsubscribe is None:
            self._unsubscribe = self._core.queue.subscribe(self._note)
            self._recalling = self._core.pool.context.tasks.spawn(self._recall())
            self._core.pool.context.tasks.spawn(self._keep_while_wanted())
        async with self._reading:
            if time.monotonic() - self._read_at > _REREAD_S:
                # The living must be shown even when the database is in trouble.
                with suppress(StorageError):
                    await self._read_gone()
                self._read_at = time.monotonic()
        if not self._recalling.done():
            await asyncio.wait([self._recalling], timeout=patience_s)

    async def _read_gone(self) -> None:
        oldest = time.time() - SPAN_S_MAX
        last = next(reversed(self.gone.values()), None)
        new = await self.records.gone_after((last and last.gone_at) or oldest, GONE_MAX)
        self.gone.update((record.token, record) for record in reversed(new))
        while first := next(iter(self.gone.values()), None):
            if len(self.gone) <= GONE_MAX and (first.gone_at or 0) > oldest:
                break
            del self.gone[first.token]

    async def _keep_while_wanted(self) -> None:
        while time.monotonic() - self._wanted_at < _UNWATCHED_S:
            await asyncio.sleep(_UNWATCHED_S)
            records = *self.gone.values(), *(w.record for w in self._core.pool.workers())
            for instance_id in self._stays.keys() - {record.instance_id for record in records}:
                del self._stays[instance_id]
        assert self._unsubscribe is not None
        self._unsubscribe()
        self._unsubscribe = None
        self._stays.clear()
        self.gone.clear()

    async def _recall(self) -> None:
        queue = self._core.queue
        found = await _latest_finished(queue) if isinstance(queue, SqlQueue) else []
        meanwhile, self._stays = self._stays, defaultdict(dict)
        for container in reversed(found):
            for attempt in container.attempts:
                self._add(attempt.instance, attempt.id, Stay.of(container, attempt))
        for instance_id, stays in meanwhile.items():
            for attempt_id, stay in stays.items():
                self._add(instance_id, attempt_id, stay)

    def _note(self, containers: Iterable[Container]) -> None:
        for container in containers:
            if container.attempts and (attempt := container.attempts[-1]).result:
                self._add(attempt.instance, attempt.id, Stay.of(container, attempt))

    def _add(self, instance_id: str, attempt_id: str, stay: Stay) -> None:
        stays = self._stays[instance_id]
        stays[attempt_id] = stay
        if len(stays) > STAYS_MAX:
            del stays[next(iter(stays))]


async def _latest_finished(queue: SqlQueue) -> list[Container]:
    """In short transactions, so that the queue's commits go between them."""
    found: list[Container] = []
    states, cursor = [State.COMPLETE, State.CANCELLED], None
    with suppress(StorageError):
        while len(found) < RECALLED_MAX:
            page = await queue.search(states=states, cursor=cursor, newest_first=True)
            found += page.items
            if (cursor := page.next) is None:
                break
    return found
