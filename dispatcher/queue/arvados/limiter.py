"""Finds how many requests at once a server can bear."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

FIRST_LIMIT = 8
PAUSE_S = 1.0


class Limiter:
    def __init__(self, ceiling: int) -> None:
        """A ceiling of 0 is none."""
        self._ceiling = ceiling or math.inf
        self._limit = min(FIRST_LIMIT, self._ceiling)
        self._in_flight = 0
        self._paused_until = -math.inf
        self._line = asyncio.Lock()
        self._one_left = asyncio.Event()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._line:
            while (pause_s := self._paused_until - _now()) > 0 or self._in_flight >= self._limit:
                self._one_left.clear()
                await (asyncio.sleep(pause_s) if pause_s > 0 else self._one_left.wait())
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._one_left.set()

    def succeeded(self) -> None:
        """Call within a turn. A limit that is far from reached has proved nothing, and stays."""
        if _now() >= self._paused_until:
            raised = min(self._limit + max(1, self._limit // 10), 2 * self._in_flight)
            self._limit = min(max(self._limit, raised), self._ceiling)

    def overloaded(self) -> None:
        """Requests that were in flight together count as one."""
        if _now() >= self._paused_until:
            self._limit = (self._limit + 1) // 2
            self._paused_until = _now() + PAUSE_S


def _now() -> float:
    return asyncio.get_running_loop().time()
