"""Keeps long loops from stalling the scheduler, which shares the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import perf_counter
from typing import TypeVar

_SHORTEST_TURN_S = 0.005
_LONGEST_TURN_S = 0.1

T = TypeVar("T")


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Let other tasks run every few milliseconds. `items` must not change meanwhile."""
    turn_ends = perf_counter() + _SHORTEST_TURN_S
    for item in items:
        yield item
        if (paused_at := perf_counter()) > turn_ends:
            await asyncio.sleep(0)
            # A busy fleet makes the others' turn long, and a fixed one of ours would starve.
            our_share_s = (perf_counter() - paused_at) / 4
            turn_ends = perf_counter() + min(max(our_share_s, _SHORTEST_TURN_S), _LONGEST_TURN_S)
