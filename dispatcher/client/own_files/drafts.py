"""Finds the drafts of a client, or of the dispatcher of a `run --local`, that was killed.

Each such process notes its drafts in a file of its own, and holds a lock on that file while it
lives. The file holds a destination and a label for each draft, and a NUL after either.
"""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path

from dispatcher.client.own_files.paths import state_folder


class DraftNote:
    """One process's note. Any thread may add to it."""

    def __init__(self) -> None:
        self._path = _notes() / os.urandom(8).hex()
        self._fd: int | None = None
        self._opening = threading.Lock()

    def add(self, destination: Path, label: str) -> None:
        with suppress(OSError):  # An output is worth more than its clean-up.
            with self._opening:
                if self._fd is None:
                    self._path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._path.parent.mkdir(mode=0o700, exist_ok=True)
                    self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            os.write(self._fd, os.fsencode(f"{destination}\0{label}\0"))

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            # A signal may have cut the last draft's own clean-up short.
            _remove_if_dead(self._path)


def remove_dead_drafts() -> None:
    with suppress(OSError):
        for note in _notes().iterdir():
            _remove_if_dead(note)


def _remove_if_dead(note: Path) -> None:
    from dispatcher.trees.draft_tree import DraftTree

    with suppress(OSError), note.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The process of an empty note may be about to lock it.
        if fields := os.fsdecode(file.read()).split("\0")[:-1]:
            for destination, label in zip(fields[::2], fields[1::2], strict=False):
                DraftTree(Path(destination), label).discard()
            note.unlink()


def _notes() -> Path:
    return state_folder() / "drafts"
