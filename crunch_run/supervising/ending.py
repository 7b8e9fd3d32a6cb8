"""Ending a set of processes: TERM, then KILL once the grace is over."""

from __future__ import annotations

import signal
import time

from crunch_run import processes
from crunch_run.processes import Parents, Process
from crunch_run.state.pidfile import Pidfile

STALE_AFTER_S = 5.0


class Ending:
    def __init__(self, pidfile: Pidfile, grace_s: float) -> None:
        self._pidfile = pidfile
        self._began = time.monotonic()
        self._kill_at = self._began + grace_s
        self._first_kill: float | None = None
        self._warned: set[Process] | None = None
        self._stale = False

    @property
    def grace_left_s(self) -> float:
        return self._kill_at - time.monotonic()

    @property
    def overdue(self) -> bool:
        return self.grace_left_s <= 0

    def hurry(self, grace_s: float) -> None:
        """Leave no more than this much of the grace."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def press(self, remaining: Parents) -> float:
        """Signal what remains. Return the seconds to wait before pressing again."""
        now = time.monotonic()
        pause_s = min(0.01 + (now - self._began) / 10, 0.5)
        if self._warned is None or now < self._kill_at:
            self._warn(remaining)
            return max(0, min(pause_s, self._kill_at - now))
        for process in remaining:
            processes.send(process, signal.SIGKILL)
        if self._first_kill is None:
            self._first_kill = now
        elif now - self._first_kill > STALE_AFTER_S and not self._stale:
            self._stale = True
            self._pidfile.add(stale=True)
        return pause_s

    def _warn(self, remaining: Parents) -> None:
        warned = self._warned or set()
        pids = {process.pid for process in remaining}
        for process, parent in remaining.items():
            # A newcomer whose parent lives may be that parent's cleanup, so it is left to work.
            if self._warned is None or (process not in warned and parent not in pids):
                warned.add(process)
                processes.send(process, signal.SIGTERM)
                processes.send(process, signal.SIGCONT)
        self._warned = warned
