"""Calls to one cloud: paced, counted, held back when it throttles us, and given a deadline."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import TypeVar

import structlog

from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers import blocking
from dispatcher.drivers.protocol import CloudError, RateLimited
from dispatcher.model.stats import PoolStats
from dispatcher.worker.timing import Pace, backoff_s, now

log = structlog.get_logger()
T = TypeVar("T")
DEADLINE_S = 600.0
"""A backstop: a driver's own deadlines are shorter."""


class Operation(StrEnum):
    CREATE = "Create"
    LIST = "List"
    LOOKUP = "Lookup"
    DESTROY = "Destroy"
    SET_TAGS = "SetTags"


class Calls:
    def __init__(
        self,
        settings: Callable[[], CloudSettings],
        stats: PoolStats,
        require_lead: Callable[[], None] = lambda: None,
    ) -> None:
        self._require_lead = require_lead
        self._settings = settings
        self._stats = stats
        self._pace = Pace()
        self._held_until = dict.fromkeys(Operation, -math.inf)
        self._throttled: Counter[Operation] = Counter()

    def held_for_s(self, operation: Operation) -> float:
        return max(0.0, self._held_until[operation] - now())

    async def make(self, operation: Operation, call: Callable[[], Awaitable[T]]) -> T:
        await self.turn(operation)
        return await self.make_now(operation, call)

    async def turn(self, operation: Operation) -> None:
        await self._pace.wait(self._settings().max_cloud_ops_per_second)
        while held_s := self.held_for_s(operation):
            await asyncio.sleep(held_s)
            await self._pace.wait(self._settings().max_cloud_ops_per_second)

    async def make_now(self, operation: Operation, call: Callable[[], Awaitable[T]]) -> T:
        self._require_lead()
        blocking.permit.set(self._require_lead)
        try:
            async with asyncio.timeout(DEADLINE_S):
                answer = await call()
        except Exception as error:
            self._require_lead()
            self._stats.driver_operations[operation, True] += 1
            if isinstance(error, RateLimited):
                self._hold(operation, error.retry_after_s)
            if isinstance(error, CloudError):
                raise
            if not isinstance(error, TimeoutError):
                # A driver's bug is its own cloud's outage, not every cloud's.
                log.exception("the driver failed", operation=operation)
            raise CloudError(f"{operation} failed: {error!r}") from error
        self._stats.driver_operations[operation, False] += 1
        del self._throttled[operation]
        return answer

    def _hold(self, operation: Operation, stated_s: float | None) -> None:
        # Calls that were in flight together are refused together, and count as one refusal.
        if not self.held_for_s(operation):
            self._throttled[operation] += 1
        if not stated_s:
            stated_s = backoff_s(self._throttled[operation], 1, 60)
        self._held_until[operation] = max(self._held_until[operation], now() + stated_s)
