"""Waiting on the real clock. Each returns the condition's first true value."""

import asyncio
import inspect
import time

GAP_S = 0.01


def until(condition, within_s=60):
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(GAP_S)
    return value


async def eventually(condition, within_s=60):
    """The condition may be async."""
    async with asyncio.timeout(within_s):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(GAP_S)
