"""Places on the dispatcher's own disks. Their bytes pass through the dispatcher, over SSH."""

import asyncio
import hashlib
import os
import stat
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from crunch_run.frames import Frame
from crunch_run.staging import archive, patterns
from crunch_run.staging.cache import LARGE_BYTES
from crunch_run.staging.listing import Listing, TreeEntry, Unfollowed, item_of, look_at
from dispatcher.model.errors import Deposed, InvalidInput
from dispatcher.model.files import DIRECTORY, Versions
from dispatcher.storage.draft_tree import DraftTree
from dispatcher.storage.protocol import (
    Draft,
    Frames,
    InputPart,
    InputSink,
    OutputSource,
    TransferFailed,
    WouldReplace,
)
from dispatcher.storage.roots import LocalPath, Roots

T = TypeVar("T")
THREADS = 8
FLOWS_MAX = 16
BLOCK_BYTES = 4096
TICK_S = 0.02
"""A kernel may stamp files with a clock that moves only this often."""
COARSE_TICK_S = 2.0
"""The same, for a file system that keeps whole seconds."""


class LocalDisks:
    """Runs blocking file work in threads, and only while this dispatcher leads."""

    def __init__(self, require_lead: Callable[[], None]) -> None:
        self._require_lead = require_lead
        self._threads = ThreadPoolExecutor(THREADS, "staging")
        self.flows = asyncio.Semaphore(FLOWS_MAX)
        """Each transfer holds one while its bytes pass, which bounds the memory that they take."""

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        """A cancelled caller waits for the thread, so that its clean-up comes after the work."""

        def work_if_leading() -> T:
            # A successor gives its drafts the same names: we must not publish or remove them.
            self._require_lead()
            return work(*arguments)

        future = asyncio.get_running_loop().run_in_executor(self._threads, work_if_leading)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def version_by_stat(file: TreeEntry) -> str:
    """It leaves out the device's number, which a reboot or another host may change."""
    return f"{file.inode[1]:x}-{file.size:x}-{file.mtime_ns:x}-{file.ctime_ns:x}"


class LocalPlace:
    """A path below a storage root.

    As an input, each large file is a part of its own, and all the rest are one archive. As an
    output it is written beside its destination, and published by a rename. `version_of` gives a
    file's version, and `is_taken` knows of files that a copy of this folder has elsewhere. Both are
    called in a thread.
    """

    def __init__(
        self,
        disks: LocalDisks,
        roots: Roots,
        url: str,
        location: LocalPath,
        version_of: Callable[[TreeEntry], str] = version_by_stat,
        is_taken: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        self._disks = disks
        self._roots = roots
        self._url = url
        self._location = location
        self._version_of = version_of
        self._is_taken = is_taken

    async def input_parts(
        self, scope: str, names: Sequence[str] | None = None
    ) -> Sequence[InputPart]:
        return await self._disks.run(self._list_parts, names)

    def draft(self, label: str, keep_before: float | None = None) -> Draft:
        path = self._location.path
        return _LocalDraft(self._disks, path, label, keep_before, self._versions_of, self._is_taken)

    def versions(self, names: Sequence[str] | None) -> Versions:
        """Those of its parts. It blocks."""
        return self._versions_of(self._items(names))

    def _versions_of(self, items: Iterable[TreeEntry]) -> Versions:
        return {i.name: DIRECTORY if i.is_directory else self._version_of(i) for i in items}

    def _items(self, names: Sequence[str] | None) -> list[TreeEntry]:
        if names is None:
            return _list(self._roots, self._url, self._location)
        return _look_up(self._location.path, names, (FileNotFoundError, NotADirectoryError))

    def _list_parts(self, names: Sequence[str] | None) -> list[InputPart]:
        items = self._items(names)
        large = [
            InputPart(
                _key([item._replace(name="")]),
                partial(self._send_file, item),
                self._versions_of([item]),
            )
            for item in items
            if item.size >= LARGE_BYTES
        ]
        if not (small := [item for item in items if item.size < LARGE_BYTES]):
            return large
        disk_bytes = sum(-(-item.size // BLOCK_BYTES) * BLOCK_BYTES for item in small)
        send = partial(self._send_archive, small, disk_bytes)
        return [InputPart(_key(small), send, self._versions_of(small)), *large]

    async def _send_archive(self, items: list[TreeEntry], disk_bytes: int, sink: InputSink) -> None:
        await sink.archive(
            self._read(items, archive.pack(items)), disk_bytes, items[0].is_directory
        )

    async def _send_file(self, item: TreeEntry, sink: InputSink) -> None:
        await sink.file(self._read([item], _contents(item)), item)

    async def _read(self, items: list[TreeEntry], frames: Generator[Frame, None, None]) -> Frames:
        with closing(frames):
            await asyncio.sleep(_rest_of_tick_s(items))
            async with self._disks.flows:
                while frame := await self._disks.run(next, frames, None):
                    yield frame


class _LocalDraft:
    def __init__(
        self,
        disks: LocalDisks,
        destination: Path,
        label: str,
        keep_before: float | None,
        versions_of: Callable[[Iterable[TreeEntry]], Versions],
        is_taken: Callable[[Path], bool],
    ) -> None:
        self._disks = disks
        self._destination = destination
        self._tree = DraftTree(destination, label, keep_before)
        self._replaces = keep_before is None
        self._versions_of = versions_of
        self._is_taken = is_taken
        self._names: list[str] = []
        self._ours: set[object] = set()

    async def fill(self, source: OutputSource) -> int:
        run, tree = self._disks.run, self._tree
        if not self._replaces:
            await run(self._require_vacant, await source.files())
        async with self._disks.flows:
            await run(tree.begin, source.count, source.size)
            await source.archive(partial(run, self._take))
        await run(self._seal)
        return tree.files

    async def publish(self) -> Versions:
        return await self._disks.run(self._publish)

    def _require_vacant(self, files: Sequence[TreeEntry]) -> None:
        if any(self._is_taken(self._destination / file.name) for file in files):
            raise WouldReplace
        self._tree.require_vacant(files)

    def _take(self, frame: Frame) -> None:
        self._tree.take(frame)
        self._names += (entry.name for entry in archive.read_entries(frame))

    def _seal(self) -> None:
        self._tree.seal()
        self._tree.check()
        self._ours = {_unmoved(i) for i in _look_up(self._tree.path, self._names, (OSError,))}

    def _publish(self) -> Versions:
        """A rename changes a file's ctime, so we look after it, when it may be another's file."""
        self._tree.publish()
        there = _look_up(self._destination, self._names, (OSError,))
        found = self._versions_of(i for i in there if i.is_directory or _unmoved(i) in self._ours)
        return {name: found.get(name, "unknown") for name in self._names}

    async def discard(self) -> None:
        try:
            await self._disks.run(self._tree.discard)
        except Deposed:
            self._tree.close()


def _unmoved(item: TreeEntry) -> tuple[object, ...]:
    return item.inode, item.size, item.mtime_ns


def _rest_of_tick_s(items: list[TreeEntry]) -> float:
    """Until the clock has moved on, a file that is rewritten can keep its version."""
    newest_ns = max(item.ctime_ns for item in items)
    tick_s = TICK_S if newest_ns % 10**9 else COARSE_TICK_S
    age_s = time.time() - newest_ns / 1e9
    return tick_s - age_s if abs(age_s) < tick_s else 0


def _look_up(top: Path, names: Iterable[str], absent: tuple[type[OSError], ...]) -> list[TreeEntry]:
    """A symlink on the way leads nowhere new: only a file of a known version is ever read."""
    items = []
    for name in names:
        path = f"{top}/{name}" if name else str(top)
        with suppress(*absent):
            item = item_of(name, path, os.lstat(path))
            if item.is_directory or stat.S_ISREG(item.mode):
                items.append(item)
    return items


def _contents(item: TreeEntry) -> Generator[Frame, None, None]:
    for chunk in archive.chunks(item):
        yield Frame({}, chunk)


def _list(roots: Roots, url: str, location: LocalPath) -> list[TreeEntry]:
    path, glob = str(location.path), None
    below = str(location.path.relative_to(location.root))
    # A name that exists is never a pattern.
    if not os.path.lexists(path) and (wild := patterns.split(below)):
        path, glob = str(location.root / wild[0]), wild[1]
        if not url.lower().startswith("transfer:"):
            roots.check(path, writing=False)  # The search may not cross the state directory.
    try:
        top = look_at("", path)
    except (FileNotFoundError, NotADirectoryError):
        return []
    listing = Listing(partial(_follow, roots))
    listing.add(top, glob)
    for name, why in listing.skipped:
        raise TransferFailed(f"{name!r} {why}" if name else f"it {why}")
    return listing.items


def _follow(roots: Roots, link: str) -> str:
    try:
        target = roots.check(link, writing=False)
    except InvalidInput:
        raise Unfollowed("leads outside Dispatch.StorageRoots") from None
    assert isinstance(target, LocalPath)
    return str(target.path)


def _key(items: list[TreeEntry]) -> str:
    digest = hashlib.sha256()
    for item in items:
        # A directory's times and inode change with files that a glob does not even match.
        digest.update(ascii((item.name, item.mode) if item.is_directory else item).encode())
    return digest.hexdigest()
