"""The servers and supervisors that work in a directory, so that a teardown can find them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from crunch_run import processes
from crunch_run.processes import Process
from crunch_run.state.directory import Directory


@contextmanager
def enrolled(directory: Directory) -> Iterator[None]:
    me = processes.identify(os.getpid())
    path = f"{directory.runners}/{me.pid}.{me.start_ticks}.{processes.boot_id()}"
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        # A node with a full disk must still hand over its results, and free space.
        directory.note_fault(error)
    try:
        # A teardown closes and then reads the roster, so either it sees us or we see it.
        directory.require_open()
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)


def prune(directory: Directory) -> list[Process]:
    """Strike off the dead, and return the living."""
    living = []
    for name in os.listdir(directory.runners):
        with suppress(ValueError, OSError):
            pid, start_ticks, boot = name.split(".")
            process = Process(int(pid), int(start_ticks))
            if boot == processes.boot_id() and processes.is_alive(process):
                living.append(process)
            else:
                os.unlink(f"{directory.runners}/{name}")
    return living
