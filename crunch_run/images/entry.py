"""What the node knows of one image: a folder with two locks and a few notes."""

from __future__ import annotations

import fcntl
import hashlib
import os
import time
from contextlib import suppress
from typing import BinaryIO

from crunch_run import image_names
from crunch_run.image_names import Name
from crunch_run.images.command import TICK_S, Patience
from crunch_run.protocol import Refused, decode, encode
from crunch_run.state.directory import Directory

REMEMBER_FAILURE_S = 30.0


class Entry:
    """The folder is never removed, so everyone locks the same files."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def of(cls, directory: Directory, engine: str, name: Name) -> Entry:
        key = hashlib.sha256(str(name).encode()).hexdigest()[:32]
        folder = f"{directory.path}/images/{engine}/{key}"
        os.makedirs(folder, exist_ok=True)
        return cls(folder)

    @classmethod
    def pulled(cls, directory: Directory, engine: str) -> list[Entry]:
        """The least recently used first."""
        root = f"{directory.path}/images/{engine}"
        names = os.listdir(root) if os.path.isdir(root) else []
        entries = [cls(f"{root}/{name}") for name in names]
        return sorted((entry for entry in entries if entry.owned()), key=cls._last_use)

    def use(self, patience: Patience) -> BinaryIO:
        """The image is not evicted while this file is open."""
        file = self._lock("use", fcntl.LOCK_SH, patience)
        os.utime(file.fileno())
        return file

    def take_turn(self, patience: Patience) -> BinaryIO:
        """Nobody else pulls the image while this file is open."""
        return self._lock("turn", fcntl.LOCK_EX, patience)

    def seize(self) -> BinaryIO | None:
        """None if the image is in use. Otherwise nobody uses it while this file is open."""
        file = open(f"{self.folder}/use", "ab")  # noqa: SIM115
        if _try_lock(file, fcntl.LOCK_EX):
            return file
        file.close()
        return None

    def own(self, name: Name) -> None:
        self._write("owned", str(name).encode())

    def owned(self) -> Name | None:
        """The name under which we pulled it, if we did."""
        with suppress(ValueError):
            return image_names.parse(self._read("owned").decode())
        return None

    def disown(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self.folder}/owned")

    def note_failure(self, why: str, revision: object) -> None:
        self._write("failed", encode({"why": why, "at": time.monotonic(), "revision": revision}))

    def recent_failure(self, revision: object) -> str | None:
        """A failure under other settings says nothing about these."""
        with suppress(Refused):
            note = decode(self._read("failed"))
            age_s = time.monotonic() - note["at"]
            if 0 <= age_s < REMEMBER_FAILURE_S and note["revision"] == revision:
                return str(note["why"])
        return None

    def _last_use(self) -> float:
        return os.stat(f"{self.folder}/use").st_mtime

    def _lock(self, name: str, mode: int, patience: Patience) -> BinaryIO:
        file = open(f"{self.folder}/{name}", "ab")  # noqa: SIM115
        try:
            while not _try_lock(file, mode):
                patience.sleep(TICK_S)
        except BaseException:
            file.close()
            raise
        return file

    def _read(self, name: str) -> bytes:
        with suppress(FileNotFoundError), open(f"{self.folder}/{name}", "rb") as file:
            return file.read()
        return b""

    def _write(self, name: str, data: bytes) -> None:
        with open(f"{self.folder}/{name}", "wb") as file:
            file.write(data)


def _try_lock(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
