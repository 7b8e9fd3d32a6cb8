"""Moving an attempt to other CPUs, for engines that have no cgroup to do it with."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress

from crunch_run import marks, processes

ROUNDS_MAX = 10


def move(mark: int, cpus: Collection[int]) -> None:
    """A thread that begins meanwhile may inherit the old CPUs, so we look until none has them."""
    me = processes.identify(os.getpid())
    seen: set[int] = set()
    for _ in range(ROUNDS_MAX):
        parents = processes.snapshot()
        # We wear the mark too, and our own affinity must stay the node's.
        threads = _threads(marks.find([mark], parents).keys() - {me}) - seen
        seen |= threads
        if not [thread for thread in threads if _set(thread, cpus)]:
            return


def _threads(owners: Collection[processes.Process]) -> set[int]:
    found: set[int] = set()
    for process in owners:
        with suppress(FileNotFoundError, ProcessLookupError):
            found.update(map(int, os.listdir(f"/proc/{process.pid}/task")))
    return found


def _set(thread: int, cpus: Collection[int]) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        if os.sched_getaffinity(thread) != set(cpus):
            os.sched_setaffinity(thread, cpus)
            return True
    return False
