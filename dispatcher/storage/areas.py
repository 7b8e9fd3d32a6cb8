"""Each `run` has an area in the state directory. Everything here blocks.

| In an area | Holds |
|---|---|
| `files/` | What `transfer://ID/` names |
| `versions/` | A hard link to each of those files, named by its version |
| `client.json` | What the client said of its outputs' destinations |
| `submissions` | The ids of those that use the area |
| `uploaded` | The sizes of uploads. For a client of the first release, it identifies each file |
| `released`, `spare` | The client needs it no more; it may go when the disk is short |

The folder's own mtime is its last use. `.shared/USER/` has one more link to each version in a
user's areas, by which a later `run` gets the file without an upload.
"""

import errno
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from crunch_run.staging.archive import PERMISSIONS
from crunch_run.staging.listing import Listing, TreeEntry, look_at
from crunch_run.state.trash import remove_tree
from dispatcher.durable import write_durably
from dispatcher.model.container import ADMIN
from dispatcher.model.errors import NotFound, StorageFull
from dispatcher.model.files import DIRECTORY, TRANSFER_ID, Collected, Versions, digest_of
from dispatcher.storage.roots import TRANSFERS
from dispatcher.trees.body import Expected
from dispatcher.trees.draft_tree import sync_directories
from dispatcher.trees.versions import look_up, token_of, version_by_stat

RESERVE_BYTES = 256 * 2**20
"""An upload leaves this much of the disk to the queue."""
AMPLE_BYTES = 10 * 2**30
AMPLE_SHARE = 0.2
"""Spare areas stay while either of these is free."""
SHARED = ".shared"

Offer = tuple[str, str, int, int]
"""A path below `files/` and its version, and for a directory its mode and mtime."""


class Area:
    """The files of one `run` and of its reruns.

    No file here is written in place, and its link in `versions/` keeps its inode from being used
    again. So the inode tells the version, in every area that has the file.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "files"
        self.versions = folder / "versions"
        self._owner = folder.name.partition("-")[2] or ADMIN
        self._shared = folder.parent / SHARED / self._owner

    def create(self) -> None:
        self.files.mkdir(parents=True, exist_ok=True)
        self.touch()

    def exists(self) -> bool:
        return self.files.is_dir() and not self.is_marked("released")

    def touch(self) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.folder)

    def used_at(self) -> float:
        return self.folder.stat().st_mtime

    def mark(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.folder / name).touch()

    def is_marked(self, name: str) -> bool:
        return (self.folder / name).exists()

    def submissions(self) -> set[str]:
        return self._lines("submissions")

    def note_submission(self, submission: str) -> None:
        with suppress(FileNotFoundError):
            if submission not in self.submissions():
                (self.folder / "spare").unlink(missing_ok=True)
                self._append("submissions", [submission])
        self.touch()

    # What the client brings

    def describe(self, places: Mapping[str, str], taken: Collection[str]) -> None:
        self.versions.mkdir(exist_ok=True)
        said = {"places": places, "taken": list(taken)}
        write_durably(self.folder / "client.json", json.dumps(said).encode())
        self._forget()

    def places(self) -> dict[str, str]:
        return dict(self._said["places"])

    def is_taken(self, path: Path) -> bool:
        """Whether the client had a file there, which it may not have uploaded."""
        return token_of(f"/{path.relative_to(self.files)}") in self._said["taken"]

    def link(self, offers: Iterable[Offer]) -> set[str]:
        """Put each in `files/`, and return the versions that must be uploaded first."""
        missing = set()
        changed: set[Path] = set()
        for name, version, mode, mtime_ns in offers:
            path = self.files / name
            if path.parent not in changed:
                changed.update(path.parents[: name.count("/") + 1])
            if version == DIRECTORY:
                path.mkdir(parents=True, exist_ok=True)
                os.utime(path, ns=(mtime_ns, mtime_ns))
                path.chmod(mode & PERMISSIONS)
            elif not self._link(version, path):
                missing.add(version)
        sync_directories([f for f in (self.folder, self.versions, *changed) if f.is_dir()])
        self.touch()
        self._forget()
        return missing

    def uploaded_bytes(self) -> int:
        return sum(int(line.split()[0]) for line in self._lines("uploaded"))

    def note_size(self, size_bytes: int) -> None:
        self._append("uploaded", [f"{size_bytes} {secrets.token_hex(8)}"])
        self.touch()

    # What containers read and write

    def version_of(self, file: TreeEntry) -> str:
        """A file that a container has stored gets its version when it is first seen."""
        if (known := self._version_by_inode) is None:
            return version_by_stat(file)
        inode = file.inode[1]
        if inode not in known:
            version = token_of(self.folder.name, inode, file.size, file.mtime_ns)
            if not self._keep(file, version):
                return version
            known[inode] = version
        return known[inode]

    def identify(self, file: TreeEntry) -> object:
        """For a node's cache. Clients choose versions, so each user has a set of their own."""
        return self._owner, file.name, self.version_of(file)

    def stored(self, path: Path, output: Collected, manifest: Versions) -> list[TreeEntry]:
        """The entries of an output, but for the files that another container has replaced."""
        if not output.version:
            return self.results(path, Expected([output.path]))
        names = sorted(manifest) if output.is_directory else [""]
        items = look_up(path, names, (FileNotFoundError, NotADirectoryError))
        if not items or len(items) < len(names):
            raise NotFound("the server no longer keeps it")
        if output.is_directory:
            return [i for i in items if i.is_directory or self.version_of(i) == manifest[i.name]]
        return [i for i in items if digest_of({"": self.version_of(i)}) == output.version]

    # For clients of the first release, which upload and download by path

    def can_set_aside(self) -> bool:
        """Such a client asks only for the destinations, so it would miss what was set aside."""
        return self.versions.is_dir()

    def note_upload(self, path: Path) -> None:
        new = {_identity(item) for item in _items(path) if not item.is_directory}
        self._append("uploaded", new - self._lines("uploaded"))

    def results(self, path: Path, expected: Expected) -> list[TreeEntry]:
        """What was uploaded is left out: the user may have changed the originals since."""
        uploaded = self._lines("uploaded")
        with suppress(FileNotFoundError, NotADirectoryError):
            new = (item for item in _items(path) if _identity(item) not in uploaded)
            if items := [item for item in new if expected.admits(item.name, item.mode)]:
                return items
        raise NotFound("no container has written that")

    def _link(self, version: str, path: Path) -> bool:
        ours, shared = self.versions / version, self._shared / version
        try:
            if ours.is_file():
                self._share(version)
            else:
                os.link(shared, ours)
            if not (path.exists() and path.samefile(ours)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                os.link(ours, path)
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno != errno.EMLINK:
                raise
            # The file system allows no more links to it, so later areas get a new copy.
            shared.unlink(missing_ok=True)
            ours.unlink(missing_ok=True)
            return False
        return True

    def _keep(self, file: TreeEntry, version: str) -> bool:
        """Another container may replace the file meanwhile, so we look at what we have linked."""
        link = self.folder / f"link-{secrets.token_hex(8)}"
        try:
            os.link(file.path, link)
            if link.stat().st_ino != file.inode[1]:
                return False
            link.rename(self.versions / version)
        except OSError:
            return False
        finally:
            link.unlink(missing_ok=True)
        self._share(version)
        return True

    def _share(self, version: str) -> None:
        with suppress(OSError):  # A later `run` then uploads it.
            self._shared.mkdir(parents=True, exist_ok=True)
            os.link(self.versions / version, self._shared / version)

    @cached_property
    def _version_by_inode(self) -> dict[int, str] | None:
        """None in the area of a client of the first release, which shares no file."""
        if not self.versions.is_dir():
            return None
        found = {}
        for name in os.listdir(self.versions):
            with suppress(FileNotFoundError):
                found[os.lstat(f"{self.versions}/{name}").st_ino] = name
        return found

    @cached_property
    def _said(self) -> dict[str, Any]:
        try:
            said = json.loads((self.folder / "client.json").read_bytes())
        except FileNotFoundError:
            return {"places": {}, "taken": set()}
        return {"places": said["places"], "taken": set(said["taken"])}

    def _forget(self) -> None:
        for name in ("_version_by_inode", "_said"):
            vars(self).pop(name, None)

    def _lines(self, name: str) -> set[str]:
        try:
            return set((self.folder / name).read_text().splitlines())
        except FileNotFoundError:
            return set()

    def _append(self, name: str, lines: Iterable[str]) -> None:
        with (self.folder / name).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)


area_at = lru_cache(maxsize=256)(Area)
"""The routes and staging share each one, and so what it has read."""


class Areas:
    """All the areas of a state directory, by their names."""

    def __init__(self, state_dir: Path) -> None:
        self._top = Path(os.path.realpath(state_dir)) / TRANSFERS

    def __getitem__(self, name: str) -> Area:
        return area_at(self._top / name)

    def names(self) -> list[str]:
        found = os.listdir(self._top) if self._top.is_dir() else []
        return [name for name in found if re.match(TRANSFER_ID, name)]

    def has_room(self, size_bytes: int) -> bool:
        return shutil.disk_usage(self._top.parent).free >= size_bytes + RESERVE_BYTES

    def check_room(self, size_bytes: int) -> None:
        if not self.has_room(size_bytes):
            raise StorageFull("the server's state directory has too little room for this upload")

    def sweep(
        self, names: Iterable[str], in_use: Collection[str], lifetime_s: float, wanted_bytes: int
    ) -> list[str]:
        """Remove those that are due, and spare ones until the disk has room. Returns them."""
        due, spare = [], []
        for name in names:
            area = Area(self._top / name)
            with suppress(FileNotFoundError):
                if name in in_use:
                    area.touch()
                elif area.is_marked("released") or time.time() - area.used_at() > lifetime_s:
                    due.append(name)
                elif area.is_marked("spare"):
                    spare.append((area.used_at(), name))
        self._remove(due)
        spare.sort(reverse=True)
        while spare and not self._has_ample_room(wanted_bytes):
            due.append(spare.pop()[1])
            self._remove(due[-1:])
        return due

    def _has_ample_room(self, wanted_bytes: int) -> bool:
        total = shutil.disk_usage(self._top.parent).total
        return self.has_room(wanted_bytes + min(AMPLE_BYTES, int(AMPLE_SHARE * total)))

    def _remove(self, names: Collection[str]) -> None:
        if not names:
            return
        for name in names:
            with suppress(FileNotFoundError):
                remove_tree(str(self._top / name))
        area_at.cache_clear()
        for link in self._top.glob(f"{SHARED}/*/*"):
            with suppress(FileNotFoundError):
                if link.lstat().st_nlink == 1:
                    link.unlink()
        for folder in (*self._top.glob(f"{SHARED}/*"), self._top / SHARED):
            with suppress(OSError):
                folder.rmdir()


def _items(path: Path) -> list[TreeEntry]:
    listing = Listing(follow=lambda link: link)
    listing.add(look_at("", str(path)))
    return listing.items


def _identity(item: TreeEntry) -> str:
    return f"{item.size} {item.inode[1]} {item.ctime_ns}"
