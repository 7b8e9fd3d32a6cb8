"""Keeps the cache up to date, and learns what each new container needs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

import structlog

from dispatcher.model.container import Spec
from dispatcher.model.errors import InvalidInput
from dispatcher.model.resources import Resources
from dispatcher.queue.arvados.cache import Cache, CachedContainer
from dispatcher.queue.arvados.client import ApiError
from dispatcher.queue.arvados.containers import ContainerApi
from dispatcher.queue.arvados.needs import spec_of

log = structlog.get_logger()
SIZED_AT_ONCE = 8
"""Few, so that a lock never waits behind the mounts of a long queue."""
TRIES_BEFORE_A_GUESS = 3
UNDECODABLE = "json: cannot unmarshal"
"""The controller's words for a record that it cannot read itself."""


@dataclass(frozen=True, slots=True)
class PollSettings:
    poll_interval_s: float
    keep_buffers_per_vcpu: int = 0


class Poller:
    """Lists the containers that wait or that we have locked, and reads each new one's mounts.

    The scheduler hears of a container only once its size is known. A failed poll is repeated.
    """

    def __init__(
        self,
        containers: ContainerApi,
        cache: Cache,
        settings: PollSettings,
        reject: Callable[[CachedContainer, str], Awaitable[None]],
    ) -> None:
        self._containers = containers
        self._cache = cache
        self._settings = settings
        self._reject = reject
        self._unsized: Iterator[CachedContainer] = iter(())
        self._more_to_size = asyncio.Event()
        self.problem: str | None = None

    async def start(self, on_delay: Callable[[str], Awaitable[None]] | None) -> None:
        while not await self._try_to_poll():
            if on_delay:
                await on_delay(f"it cannot poll the queue: {self.problem}")
            await asyncio.sleep(self._settings.poll_interval_s)

    async def run(self) -> None:
        await _together(self._keep_polling, *[self._keep_sizing] * SIZED_AT_ONCE)

    async def _keep_polling(self) -> None:
        now, took_s = asyncio.get_running_loop().time, 0.0
        while True:
            await asyncio.sleep(max(self._settings.poll_interval_s, took_s))
            began_at = now()
            await self._try_to_poll()
            took_s = now() - began_at

    async def _try_to_poll(self) -> bool:
        try:
            await self._poll()
        except ApiError as error:
            if str(error) != self.problem:
                log.warning("cannot poll the queue; will keep trying", error=str(error))
            self.problem = str(error)
            return False
        self.problem = None
        return True

    async def _poll(self) -> None:
        cache, containers = self._cache, self._containers
        cache.token_uuid = cache.token_uuid or await containers.own_token_uuid()
        cache.begin_poll()
        known = set(cache.entries)
        listed = await containers.locked_by(cache.token_uuid) + await containers.waiting()
        found = {record.uuid: record for record in listed}
        missing = (known & cache.entries.keys()) - found.keys()
        found |= {record.uuid: record for record in await containers.among(missing)}
        cache.end_poll(found, deleted=sorted(missing - found.keys()))

        unsized = [entry for entry in cache.entries.values() if entry.spec is None]
        waiting = (entry for entry in unsized if entry.waiting)
        # Those that failed go last, or a few of them could keep all others from being sized.
        self._unsized = iter(sorted(waiting, key=lambda e: (e.failed_sizings, -e.record.priority)))
        self._more_to_size.set()
        # The scheduler must know of these before it meets their runners.
        await _together(*(partial(self._size, entry) for entry in unsized if not entry.waiting))

    async def _keep_sizing(self) -> None:
        while True:
            await self._more_to_size.wait()
            if entry := next(self._unsized, None):
                try:
                    await self._size(entry)
                except ApiError as error:
                    entry.failed_sizings += 1
                    log.warning(
                        "cannot size a container", container=entry.record.uuid, error=str(error)
                    )
                    await asyncio.sleep(self._settings.poll_interval_s)
            else:
                self._more_to_size.clear()

    async def _size(self, seen: CachedContainer) -> None:
        async with self._cache.working_on(seen.record.uuid) as entry:
            if entry is None or entry.spec is not None:
                return
            try:
                read = self._mounts if entry.waiting else self._mounts_or_a_guess
                mounts = await read(entry)
                entry.spec = spec_of(entry.record, mounts, self._settings.keep_buffers_per_vcpu)
            except InvalidInput as error:
                if entry.waiting:
                    await self._reject(entry, f"its needs cannot be read: {error}")
                else:  # It may be running: leave it be.
                    entry.spec, entry.spec_is_a_guess = Spec((), Resources()), True

    async def _mounts_or_a_guess(self, entry: CachedContainer) -> object:
        """The poll waits for this, and one container must not fail every poll."""
        for _ in range(TRIES_BEFORE_A_GUESS):
            try:
                return await self._mounts(entry)
            except ApiError as error:
                cause = str(error)
        log.warning("sizing a container with no mounts", container=entry.record.uuid, error=cause)
        entry.spec_is_a_guess = True
        return None

    async def _mounts(self, entry: CachedContainer) -> object:
        try:
            return await self._containers.mounts(entry.record.uuid)
        except ApiError as error:
            if UNDECODABLE in str(error):
                raise InvalidInput(str(error)) from None
            raise


async def _together(*jobs: Callable[[], Awaitable[None]]) -> None:
    """Like a TaskGroup, but the first error comes as it is, not in a group."""
    tasks = [asyncio.ensure_future(job()) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
