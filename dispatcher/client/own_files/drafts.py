"""Finds the drafts of a client that was killed in a download.

A client notes its present destination in a file that bears its drafts' label, and holds a lock on
that file while it lives.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from dispatcher.client.own_files.paths import state_folder


class DraftNote:
    """One client's note. It has one draft at a time."""

    def __init__(self) -> None:
        self.label = os.urandom(8).hex()
        self._path = _notes() / self.label
        self._fd: int | None = None

    def write(self, destination: Path) -> None:
        with suppress(OSError):  # A download is worth more than its clean-up.
            if self._fd is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX)
            os.pwrite(self._fd, os.fsencode(destination) + b"\0", 0)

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
        # The client of an empty note may be about to lock it.
        if destination := file.read().partition(b"\0")[0]:
            DraftTree(Path(os.fsdecode(destination)), note.name).discard()
            note.unlink()


def _notes() -> Path:
    return state_folder() / "drafts"
