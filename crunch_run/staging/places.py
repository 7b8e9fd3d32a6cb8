"""Where inputs wait on a node. Nothing is fsynced, so it counts only in the boot that made it."""

from __future__ import annotations

import fcntl
import os
import stat
from contextlib import suppress

from crunch_run import processes
from crunch_run.state import trash
from crunch_run.state.directory import Directory

FOLDER = "inputs"


def cache(directory: Directory) -> str:
    return f"{directory.path}/{FOLDER}/{processes.boot_id()}/cache"


def staged(directory: Directory) -> str:
    """Holds the future work directory of each attempt that has not started, locked by its maker."""
    return f"{directory.path}/{FOLDER}/{processes.boot_id()}/staged"


def hold(path: str, wait: bool = True) -> int | None:
    """Lock a directory. If we wait it is made as well; if not, None means busy or gone."""
    while True:
        if wait:
            os.makedirs(path, 0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if os.path.samestat(os.fstat(fd), os.stat(path)):
                    return fd
            os.close(fd)
        if not wait:
            return None


def remove_if_unused(directory: Directory, path: str) -> bool:
    fd = hold(path, wait=False)
    if fd is None:
        return False
    try:
        remove(directory, path)
    finally:
        os.close(fd)
    return True


def remove(directory: Directory, path: str) -> None:
    """It vanishes at once, so that nobody finds half of it."""
    with suppress(FileNotFoundError):
        os.chmod(path, stat.S_IRWXU)
        os.rename(path, f"{directory.trash}/{os.urandom(8).hex()}")
        trash.empty(directory)


def children(path: str) -> list[str]:
    with suppress(FileNotFoundError):
        return [f"{path}/{name}" for name in os.listdir(path)]
    return []
