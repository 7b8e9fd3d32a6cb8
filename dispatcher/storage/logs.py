"""Where the stdout and stderr of finished attempts are kept."""

import asyncio
import errno
import os
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from crunch_run.protocol import is_id
from dispatcher.durable import make_directory_durably, rename_durably, sync
from dispatcher.model.container import Stream
from dispatcher.model.errors import StorageError, StorageFull

CHUNK_BYTES = 256 * 1024
SPARE_BYTES_MAX = 64 * 2**20

T = TypeVar("T")


class Logs(Protocol):
    async def store(
        self, attempt_id: str, stream: Stream, chunks: AsyncIterator[bytes], expected: int = 0
    ) -> int:
        """Durably keep the whole log or nothing, and return its size. Safe to repeat.

        Raises StorageError, or whatever `chunks` raises. An empty log is not stored. With no room
        for `expected` bytes, it raises StorageFull before it asks for a chunk.
        """

    async def read(self, attempt_id: str, stream: Stream, offset: int) -> bytes:
        """One chunk from `offset` on. Empty at the end, or if there is no such log."""


class FileLogs:
    """One file for each log. Only one of these may write to a directory at a time."""

    def __init__(self, directory: Path, executor: Executor) -> None:
        self._directory = directory
        self._executor = executor
        self._incoming = _Incoming(directory / "incoming")
        self._was_full = False

    async def store(
        self, attempt_id: str, stream: Stream, chunks: AsyncIterator[bytes], expected: int = 0
    ) -> int:
        path = self._path(attempt_id, stream)
        draft = _Draft(self._incoming)
        size = 0
        # Buffered so that the usual, short log takes one trip to the executor.
        pending = bytearray()
        try:
            if expected >= CHUNK_BYTES or (expected and self._was_full):
                await self._on_disk(draft.reserve, expected)
            async for chunk in chunks:
                size += len(chunk)
                pending += chunk
                if len(pending) >= CHUNK_BYTES:
                    await self._on_disk(draft.append, pending)
                    pending = bytearray()
            if size:
                await self._on_disk(draft.publish, pending, path)
        except BaseException:
            await asyncio.shield(self._on_disk(draft.discard))
            raise
        self._was_full = False
        return size

    async def read(self, attempt_id: str, stream: Stream, offset: int) -> bytes:
        return await self._on_disk(_read_chunk, self._path(attempt_id, stream), offset)

    async def delete(self, attempt_ids: Sequence[str]) -> None:
        """Durably, so that no log outlives the record that leads to it."""
        paths = [self._path(attempt_id, stream) for attempt_id in attempt_ids for stream in Stream]
        await self._on_disk(_remove, paths)

    def _path(self, attempt_id: str, stream: Stream) -> Path:
        if not is_id(attempt_id):
            raise StorageError(f"{attempt_id!r} is not the id of an attempt")
        return self._directory / attempt_id[-2:] / f"{attempt_id}.{stream}"

    async def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._executor, work, *arguments)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._was_full = True
                raise StorageFull(f"the disk that holds {self._directory} is full") from error
            raise StorageError(f"cannot use the logs in {self._directory}: {error}") from error


class _Incoming:
    """The folder of half-written logs. What a crash left there goes at its first use."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._swept = False

    def new_file(self) -> Path:
        with self._lock:
            if not self._swept:
                shutil.rmtree(self._directory, ignore_errors=True)
                self._swept = True
            make_directory_durably(self._directory)
        descriptor, name = tempfile.mkstemp(dir=self._directory)
        os.close(descriptor)
        return Path(name)


class _Draft:
    """A log being written. The lock makes a cancelled store's `discard` wait for its last write."""

    def __init__(self, incoming: _Incoming) -> None:
        self._incoming = incoming
        self._lock = threading.RLock()
        self._path: Path | None = None
        self._size = 0

    def reserve(self, size: int) -> None:
        """Take the room now, or logs that each fit could all fail halfway together."""
        with self._lock:
            self._path = self._incoming.new_file()
            disk = shutil.disk_usage(self._path)
            # A long log leaves some room for the queue, and for the logs of other containers.
            spare = min(SPARE_BYTES_MAX, disk.total // 20, size)
            if disk.free < size + spare:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with self._path.open("r+b") as file:
                try:
                    os.posix_fallocate(file.fileno(), 0, size)
                except OSError as error:
                    if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                        raise

    def append(self, data: bytearray) -> Path:
        with self._lock:
            self._path = self._path or self._incoming.new_file()
            # Not "ab", which would start anew, without the head, if the file had been removed.
            with self._path.open("r+b") as file:
                file.seek(self._size)
                self._size += file.write(data)
            return self._path

    def publish(self, tail: bytearray, destination: Path) -> None:
        with self._lock:
            whole = self.append(tail)
            os.truncate(whole, self._size)
            sync(whole)
            make_directory_durably(destination.parent)
            rename_durably(whole, destination)

    def discard(self) -> None:
        with self._lock, suppress(OSError):
            if self._path:
                self._path.unlink()


def _read_chunk(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            if not 0 <= offset < os.fstat(file.fileno()).st_size:
                return b""
            return os.pread(file.fileno(), CHUNK_BYTES, offset)
    except FileNotFoundError:
        return b""


def _remove(paths: Sequence[Path]) -> None:
    changed = set()
    for path in paths:
        with suppress(FileNotFoundError):
            path.unlink()
            changed.add(path.parent)
    for directory in changed:
        sync(directory)
