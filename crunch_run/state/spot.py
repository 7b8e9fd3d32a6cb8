"""The cloud's notice that it takes a spot VM back.

The file `spot` holds "CLOUD URL", from the first-boot script. Without it nothing here acts. The
notice is appended as a second line, which needs no new disk block.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from crunch_run.job import Result
from crunch_run.state.directory import Directory, try_lock, write_all

# EC2 gives two minutes and Azure 30 s. The rest is left for collecting logs.
GRACE_S = {"ec2": 90.0, "azure": 15.0}


class Notice(NamedTuple):
    text: str
    grace_s: float

    def result(self) -> Result:
        return Result("preempted", self.text)


def source(directory: Directory) -> tuple[str, str]:
    """The cloud, and the URL of its metadata service."""
    cloud, _, url = (directory.read("spot") or "").partition("\n")[0].partition(" ")
    return cloud, url


def notice(directory: Directory) -> Notice | None:
    first, _, text = (directory.read("spot") or "").partition("\n")
    return Notice(text, GRACE_S.get(first.partition(" ")[0], 0.0)) if text else None


def record(directory: Directory, text: str) -> None:
    fd = os.open(f"{directory.path}/spot", os.O_WRONLY | os.O_APPEND)
    try:
        write_all(fd, text.encode(errors="replace") + b"\n")
        os.fsync(fd)
    finally:
        os.close(fd)


def claim_watch(directory: Directory) -> int | None:
    """A descriptor that makes its holder the only watcher; None if no further one is needed."""
    with suppress(FileNotFoundError):
        fd = os.open(f"{directory.path}/spot", os.O_RDONLY)
        if source(directory)[0] in GRACE_S and not notice(directory) and try_lock(fd):
            return fd
        os.close(fd)
    return None
