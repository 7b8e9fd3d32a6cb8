"""The runner's own errors. Supervisors leave theirs in a file, until a server passes them on."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from crunch_run.state.directory import Directory, try_lock, write_all

BACKLOG_LIMIT = 32 * 1024


def report(text: str) -> None:
    with suppress(OSError):
        write_all(2, _line(text))


def leave(directory: Directory, text: str) -> None:
    with suppress(OSError), open(directory.errors, "ab", 0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_size < BACKLOG_LIMIT:
            file.write(_line(text))


def relay(directory: Directory) -> None:
    with suppress(OSError), open(directory.errors, "r+b", 0) as file:
        if try_lock(file.fileno()) and (backlog := file.read()):
            write_all(2, backlog)
            file.truncate(0)


def trace() -> str:
    """Of the exception that is being handled."""
    import traceback  # Late, as it is slow to import and seldom needed.

    return traceback.format_exc()


def _line(text: str) -> bytes:
    return f"crunch-run: {text.rstrip()}\n".encode(errors="backslashreplace")
