"""When a dispatcher was last heard from, for the first-boot script's power-off timer."""

from __future__ import annotations

import os

from crunch_run import processes
from crunch_run.state.directory import Directory

LINE_BYTES = 64


def note(directory: Directory, held: bool) -> None:
    """Do nothing unless the first-boot script made the file."""
    try:
        fd = os.open(f"{directory.path}/contact", os.O_RDWR)
    except FileNotFoundError:
        return
    try:
        with open("/proc/uptime") as file:
            uptime = file.read().partition(".")[0]
        line = f"{processes.boot_id()} {uptime} {'held' if held else 'free'}"
        with directory.locked():
            was_held = b"held" in os.pread(fd, LINE_BYTES, 0)
            # In place, so that it works on a full disk.
            os.pwrite(fd, f"{line:{LINE_BYTES - 1}}\n".encode(), 0)
        if held != was_held:
            os.fsync(fd)
    except OSError as error:
        directory.note_fault(error)
    finally:
        os.close(fd)
