"""The directories of forgotten attempts, kept for later ones if no command changed them.

Deleting a directory can wait for the disk, and three of them cost more than a short command.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from crunch_run.protocol import STREAMS
from crunch_run.state import pidfile, trash
from crunch_run.state.directory import Directory
from crunch_run.state.pidfile import Pidfile

SPARES_MAX = 64
FOLDERS = ("work", "tmp")
FILES = frozenset((*STREAMS, pidfile.NAME))

State = list[tuple[object, ...]]


class Spares:
    """The caller of `make` and `keep` holds the directory lock."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._idle: list[tuple[str, State]] = []
        self._lent: dict[str, State] = {}
        """By attempt: how its folders were when they were new."""

    def make(self, attempt: str) -> None:
        """Make an attempt's directory, with its empty folders."""
        path = self._directory.attempt(attempt)
        while self._idle:
            spare, state = self._idle.pop()
            # A server that started later may have swept it away.
            with suppress(FileNotFoundError):
                os.rename(spare, path)
                self._lent[attempt] = state
                return
        os.mkdir(path, 0o700)
        for name in FOLDERS:
            os.mkdir(f"{path}/{name}")
            os.chmod(f"{path}/{name}", 0o755)
        with suppress(OSError):
            self._lent[attempt] = _state(path)

    def keep(self, attempt: str) -> bool:
        """Return whether this finished attempt's directory became a spare."""
        state = self._lent.pop(attempt, None)
        if state is None or len(self._idle) >= SPARES_MAX:
            return False
        path, spare = self._directory.attempt(attempt), f"{self._directory.spares}/{attempt}"
        try:
            files = set(os.listdir(path)).difference(FOLDERS)
            if not files <= FILES or _state(path) != state or _may_be_held(path):
                return False
            for name in files - {pidfile.NAME}:
                if os.lstat(f"{path}/{name}").st_size > trash.QUICK_BYTES:
                    return False
            for name in files:
                os.unlink(f"{path}/{name}")
            os.rename(path, spare)
        except OSError:
            return False
        self._idle.append((spare, state))
        return True

    def review(self, present: Iterable[str]) -> None:
        """Another runner may have forgotten an attempt of ours."""
        for attempt in self._lent.keys() - present:
            del self._lent[attempt]


def sweep(directory: Directory) -> None:
    """Move the spares of earlier servers to the trash, as only they knew them to be clean."""
    with suppress(OSError):
        for name in os.listdir(directory.spares):
            os.rename(f"{directory.spares}/{name}", f"{directory.trash}/{name}")


def withhold(directory: Directory, attempt: str) -> None:
    """Call this before opening a work directory, so that it never passes to another attempt."""
    path = directory.attempt(attempt)
    # A disk that takes no append takes no rename either, and its outputs are still wanted.
    with suppress(OSError), directory.locked():
        if os.path.exists(f"{path}/{pidfile.NAME}") and not _may_be_held(path):
            with Pidfile.open(path) as record:
                record.add(opened=True)


def _may_be_held(path: str) -> bool:
    """Only a supervisor that lived to the end is sure that no process is left in it."""
    with Pidfile.open(path) as record:
        return record.has("opened") or record.has("recoveries")


def _state(path: str) -> State:
    """The change time alone would miss a change in the clock tick that made the folder."""
    top = os.lstat(path)
    state: State = [(top.st_mode, top.st_uid, top.st_gid, os.listxattr(path))]
    for name in FOLDERS:
        folder = f"{path}/{name}"
        info = os.lstat(folder)
        owned = (info.st_ino, info.st_mode, info.st_uid, info.st_gid, info.st_ctime_ns)
        state.append((owned, os.listxattr(folder), os.listdir(folder)))
    return state
