"""Keeps long loops from stalling the scheduler, which shares the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

_TURN_S = 0.005

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Let other tasks run every few milliseconds. `items` must not change meanwhile."""
    turn_ends = time.perf_counter() + _TURN_S
    for item in items:
        yield item
        if time.perf_counter() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.perf_counter() + _TURN_S
