"""Places on the dispatcher's own disks. Their bytes pass through the dispatcher, over SSH."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar

from crunch_run.frames import Frame
from crunch_run.staging import archive, patterns
from crunch_run.staging.cache import LARGE_BYTES
from crunch_run.staging.listing import Listing, TreeEntry, Unfollowed, look_at
from dispatcher.model.errors import Deposed, InvalidInput
from dispatcher.storage.draft_tree import DraftTree
from dispatcher.storage.protocol import (
    Draft,
    Frames,
    InputPart,
    InputSink,
    OutputSource,
    TransferFailed,
)
from dispatcher.storage.roots import LocalPath, Roots

T = TypeVar("T")
THREADS = 8
FLOWS_MAX = 16
BLOCK_BYTES = 4096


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


class LocalPlace:
    """A path below a storage root.

    As an input, each large file is a part of its own, and all the rest are one archive. A file's
    version is its inode, size and times. As an output it is written beside its destination, and
    published by a rename.
    """

    def __init__(self, disks: LocalDisks, roots: Roots, url: str, location: LocalPath) -> None:
        self._disks = disks
        self._roots = roots
        self._url = url
        self._location = location

    async def input_parts(self, scope: str) -> Sequence[InputPart]:
        return await self._disks.run(self._list_parts)

    def draft(self, label: str) -> Draft:
        return _LocalDraft(self._disks, DraftTree(self._location.path, label))

    def _list_parts(self) -> list[InputPart]:
        items = _list(self._roots, self._url, self._location)
        large = [
            InputPart(_key([item._replace(name="")]), partial(self._send_file, item))
            for item in items
            if item.size >= LARGE_BYTES
        ]
        if not (small := [item for item in items if item.size < LARGE_BYTES]):
            return large
        disk_bytes = sum(-(-item.size // BLOCK_BYTES) * BLOCK_BYTES for item in small)
        return [InputPart(_key(small), partial(self._send_archive, small, disk_bytes)), *large]

    async def _send_archive(self, items: list[TreeEntry], disk_bytes: int, sink: InputSink) -> None:
        await sink.archive(self._read(archive.pack(items)), disk_bytes, items[0].is_directory)

    async def _send_file(self, item: TreeEntry, sink: InputSink) -> None:
        await sink.file(self._read(_contents(item)), item)

    async def _read(self, frames: Generator[Frame, None, None]) -> Frames:
        with closing(frames):
            async with self._disks.flows:
                while frame := await self._disks.run(next, frames, None):
                    yield frame


class _LocalDraft:
    def __init__(self, disks: LocalDisks, tree: DraftTree) -> None:
        self._disks = disks
        self._tree = tree

    async def fill(self, source: OutputSource) -> int:
        run, tree = self._disks.run, self._tree
        async with self._disks.flows:
            await run(tree.begin, source.count, source.size)
            await source.archive(partial(run, tree.take))
        await run(tree.seal)
        return tree.files

    async def publish(self) -> None:
        await self._disks.run(self._tree.publish)

    async def discard(self) -> None:
        try:
            await self._disks.run(self._tree.discard)
        except Deposed:
            self._tree.close()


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
