"""A command's stdin, fed by a client through a FIFO.

The supervisor holds the FIFO open, so the command sees an end only when the client sends one.
The feeder locks a small file while it lives, and leaves there how far it came.
"""

from __future__ import annotations

import fcntl
import os
import time

from crunch_run.engines.protocol import Engine
from crunch_run.extension import POLL_INTERVAL_S, Extension
from crunch_run.job import Result
from crunch_run.state.directory import try_lock

FIFO = "stdin"
PROGRESS = "stdin.progress"
ENDED = b"ended"
WRITING = b"writing"
"""Left by a feeder that was killed, when nobody can know how many bytes went in."""


class Progress:
    def __init__(self, attempt_path: str) -> None:
        self.fd = os.open(f"{attempt_path}/{PROGRESS}", os.O_RDWR | os.O_CREAT, 0o600)

    def read(self) -> bytes:
        """ENDED, WRITING, or the number of bytes that have gone in."""
        return os.pread(self.fd, 32, 0).strip() or b"0"

    def write(self, state: bytes) -> None:
        os.pwrite(self.fd, state.ljust(32), 0)

    def close(self) -> None:
        os.close(self.fd)


class ClientStdin(Extension):
    """The supervisor's side. It ends the command if the client stays away, or its input is torn."""

    interval_s = POLL_INTERVAL_S

    def __init__(self, attempt_path: str, timeout_s: float) -> None:
        path = f"{attempt_path}/{FIFO}"
        os.mkfifo(path, 0o600)
        self._progress = Progress(attempt_path)
        self._fifo: int | None = os.open(path, os.O_RDWR)
        self.stdin_fd = os.open(path, os.O_RDONLY)
        self._timeout_s = timeout_s
        self._fed_at: float | None = None

    def check(self, engine: Engine) -> Result | None:
        if self._fifo is None:
            return None
        no_feeder = try_lock(self._progress.fd)
        state = self._progress.read()
        fcntl.flock(self._progress.fd, fcntl.LOCK_UN)
        now = time.monotonic()
        if not no_feeder or self._fed_at is None:
            self._fed_at = now
        if state == ENDED:
            os.close(self._fifo)
            self._fifo = None
        elif no_feeder and state == WRITING:
            return Result("cancelled", "its stdin broke off")
        elif now - self._fed_at >= self._timeout_s:
            return Result("cancelled", f"no client has fed its stdin for {self._timeout_s:g} s")
        return None

    def close(self) -> None:
        self._progress.close()
        for fd in (self._fifo, self.stdin_fd):
            if fd is not None:
                os.close(fd)
