"""Each `run` has an area in the state directory. Everything here blocks.

`files/` is what `transfer://ID/` names, `uploaded` identifies the files that the client sent, and
`released` says that the client is done. The folder's own mtime is its last use.
"""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from crunch_run.staging.listing import Listing, TreeEntry, look_at
from crunch_run.state.trash import remove_tree
from dispatcher.model.errors import NotFound, StorageFull
from dispatcher.storage.roots import TRANSFERS
from dispatcher.storage.transfers.body import Expected

RESERVE_BYTES = 256 * 2**20
"""An upload leaves this much of the disk to the queue."""


class Areas:
    def __init__(self, state_dir: Path) -> None:
        self._top = Path(os.path.realpath(state_dir)) / TRANSFERS

    def ids(self) -> list[str]:
        return os.listdir(self._top) if self._top.is_dir() else []

    def create(self, area: str) -> None:
        (self._top / area / "files").mkdir(parents=True, exist_ok=True)

    def check_room(self, size_bytes: int) -> None:
        if shutil.disk_usage(self._top.parent).free < size_bytes + RESERVE_BYTES:
            raise StorageFull("the server's state directory has too little room for this upload")

    def uploaded_bytes(self, area: str) -> int:
        return sum(int(line.split()[0]) for line in self._uploaded(area))

    def note_upload(self, area: str, path: Path) -> None:
        new = {_identity(item) for item in _items(path) if not item.is_directory}
        with (self._top / area / "uploaded").open("a") as file:
            file.writelines(f"{line}\n" for line in new - self._uploaded(area))

    def results(self, area: str, path: Path, expected: Expected) -> list[TreeEntry]:
        """What was uploaded is left out: the user may have changed the originals since."""
        uploaded = self._uploaded(area)
        with suppress(FileNotFoundError, NotADirectoryError):
            new = (item for item in _items(path) if _identity(item) not in uploaded)
            if items := [item for item in new if expected.admits(item.name, item.mode)]:
                return items
        raise NotFound("no container has written that")

    def release(self, area: str) -> None:
        with suppress(FileNotFoundError):
            (self._top / area / "released").touch()

    def sweep(self, areas: Collection[str], in_use: Collection[str], lifetime_s: float) -> None:
        for area in areas:
            folder = self._top / area
            with suppress(FileNotFoundError):
                if area in in_use:
                    os.utime(folder)
                elif (folder / "released").exists() or _age_s(folder) > lifetime_s:
                    remove_tree(str(folder))

    def _uploaded(self, area: str) -> set[str]:
        try:
            return set((self._top / area / "uploaded").read_text().splitlines())
        except FileNotFoundError:
            return set()


def _age_s(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _items(path: Path) -> list[TreeEntry]:
    listing = Listing(follow=lambda link: link)
    listing.add(look_at("", str(path)))
    return listing.items


def _identity(item: TreeEntry) -> str:
    return f"{item.size} {item.inode[1]} {item.ctime_ns}"
