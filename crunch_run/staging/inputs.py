"""`--stage`: builds the work directory of an attempt that has yet to start.

The dispatcher keeps the stream open until the start has taken that directory. What is still there
when it hangs up is deleted.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from crunch_run import frames
from crunch_run.frames import Frame
from crunch_run.protocol import Json, Refused, id_field
from crunch_run.staging import cache, disk
from crunch_run.staging.archive import PERMISSIONS, Unpacker
from crunch_run.staging.stream import TransferError, TransferStream
from crunch_run.state.directory import Directory


def stage(directory: Directory) -> int:
    os.umask(0o022)
    stream = TransferStream()
    with ExitStack() as cleanup:
        stream.serve(_Stager(directory, stream, cleanup).answer, False)
    return 0


class _Stager:
    """Answers the requests of one `--stage`: `begin`, then one for each input, then `finish`."""

    def __init__(self, directory: Directory, stream: TransferStream, cleanup: ExitStack):
        self._directory = directory
        self._stream = stream
        self._cleanup = cleanup
        self._attempt = self._work = ""
        self._work_fd = -1
        self._unpackers: list[Unpacker] = []

    def answer(self, frame: Frame) -> Json:
        request, op = frame.header, frame.header.get("op")
        try:
            if op == "begin":
                self._begin(id_field(request, "attempt"))
            elif not self._work:
                raise Refused("op: the first must be begin")
            elif op == "content":
                with open(self._place(request["path"]), "xb") as file:
                    file.write(frame.body)
            elif op == "archive":
                self._archive(request)
            elif op == "file":
                with suppress(Absent):
                    self._file(request)
            elif op == "restore":
                self._restore(request["path"])
            elif op == "finish":
                for unpacker in self._unpackers:
                    unpacker.finish()
            else:
                raise Refused("op: must be begin, content, archive, file, restore or finish")
        except (FileExistsError, NotADirectoryError) as error:
            name = os.path.basename(error.filename2 or error.filename)
            raise Refused(f"{name!r} collides with another input") from None
        return {}

    def _begin(self, attempt: str) -> None:
        self._attempt, self._work = attempt, f"{disk.staged(self._directory)}/{attempt}"
        while True:
            fd = disk.hold(self._work)
            assert fd is not None
            self._cleanup.callback(os.close, fd)
            if not os.listdir(fd):
                break
            disk.remove(self._directory, self._work)  # An earlier try was killed.
        self._work_fd = fd
        self._cleanup.callback(disk.remove, self._directory, self._work)
        os.fchmod(fd, 0o755)

    def _place(self, path: str) -> str:
        """Only files and directories are staged, so no link can lead out."""
        if path.startswith("/") or ".." in path.split("/"):
            raise Refused("path: must lie in the work directory")
        place = f"{self._work}/{path}"
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def _archive(self, request: Json) -> None:
        self._place(request["path"])
        unpacker = Unpacker(self._work_fd, request["path"])
        self._unpackers.append(unpacker)
        size = request["size"]
        with cache.entry_for(self._directory, request) as entry:
            if entry.whole:
                self._require_room(size)
                with open(entry.data, "rb") as file:
                    while frame := frames.read(file):
                        unpacker.take(frame)
                return
            entry.clear()
            keep = self._require_room(size, 2 * size) >= 2 * size
            with open(entry.data if keep else os.devnull, "wb") as file:
                for frame in self._ask():
                    frames.write(file, *frame)
                    unpacker.take(frame)
            if keep:
                entry.note()

    def _file(self, request: Json) -> None:
        place = self._place(request["path"])
        with cache.entry_for(self._directory, request) as entry:
            disk.make_room(self._directory, request["size"] or 0)
            if not (entry.whole and entry.give(self._attempt, place)):
                entry.clear()
                self._require_room(request["size"] or 0)
                if "url" in request:
                    _download(request, entry.data)
                    entry.note()
                else:
                    entry.fill(frame.body for frame in self._ask())
                entry.give(self._attempt, place)
        os.chmod(place, request["mode"] & PERMISSIONS)
        mtime_ns = request.get("mtime_ns")
        if mtime_ns is not None:
            os.utime(place, ns=(mtime_ns, mtime_ns))

    def _restore(self, path: str) -> None:
        # Imported late, so that a container with no checkpoint does not pay for compiling it.
        from crunch_run.staging import checkpoint, saves

        while self._unpackers:
            self._unpackers.pop(0).finish()
        contents = f"{self._work}/{saves.CONTENTS}"
        checkpoint.restore(contents, self._place(path), self._ask(), self._require_room)

    def _ask(self) -> Iterator[Frame]:
        self._stream.send({"wanted": True})
        return self._stream.series()

    def _require_room(self, size: int, wished: int = 0) -> int:
        free = disk.make_room(self._directory, max(size, wished))
        if free < size:
            need, have = (f"{count / 2**20:,.0f} MiB" for count in (size, free))
            raise TransferError(
                f"it needs {need}, and the node has {have} free: raise `scratch`", "node"
            )
        return free


def _download(request: Json, path: str) -> None:
    # Imported late: an HTTP client would slow every other transfer's start.
    from crunch_run.staging import web

    try:
        web.download(
            request["url"],
            path,
            size=request["size"],
            etag=request.get("etag"),
            signed=request.get("signed", False),
        )
    except web.WebError as error:
        absent = any(f"HTTP {status}" in error.message for status in (404, 410))
        if absent and request.get("optional"):
            raise Absent from None
        raise TransferError(error.message, "moment" if error.transient else "request") from None


class Absent(Exception):
    """An optional input is not on its server."""
