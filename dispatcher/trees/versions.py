"""Tells whether a file has changed, without reading it."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from crunch_run.staging.listing import TreeEntry, item_of

TICK_S = 0.02
"""A kernel may stamp files with a clock that moves only this often."""
COARSE_TICK_S = 2.0
"""The same, for a file system that keeps whole seconds."""


def version_by_stat(file: TreeEntry) -> str:
    """It leaves out the device's number, which a reboot or another host may change."""
    return f"{file.inode[1]:x}-{file.size:x}-{file.mtime_ns:x}-{file.ctime_ns:x}"


def token_of(*identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def rest_of_tick_s(items: list[TreeEntry]) -> float:
    """Until the clock has moved on, a file that is rewritten can keep its version."""
    newest_ns = max(item.ctime_ns for item in items)
    tick_s = TICK_S if newest_ns % 10**9 else COARSE_TICK_S
    age_s = time.time() - newest_ns / 1e9
    return tick_s - age_s if abs(age_s) < tick_s else 0


def look_up(top: Path, names: Iterable[str], absent: tuple[type[OSError], ...]) -> list[TreeEntry]:
    """A symlink on the way leads nowhere new: only a file of a known version is ever read."""
    items = []
    for name in names:
        path = f"{top}/{name}" if name else str(top)
        with suppress(*absent):
            item = item_of(name, path, os.lstat(path))
            if item.is_directory or stat.S_ISREG(item.mode):
                items.append(item)
    return items
