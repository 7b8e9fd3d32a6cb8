"""For tests that hold both ends of a connection in one thread, with timeouts of milliseconds."""

import asyncio
import os
import time

import pytest


@pytest.fixture
async def fair_clock(monkeypatch):
    """The loop's clock stands still while the thread waits for a core, so load times nobody out."""
    stats = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def starved_s():
        return int(os.pread(stats, 64, 0).split()[1]) / 1e9

    before_s, latest = starved_s(), time.monotonic()

    def now():
        nonlocal latest
        latest = max(latest, time.monotonic() - (starved_s() - before_s))
        return latest

    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "time", now)
        yield
    os.close(stats)
