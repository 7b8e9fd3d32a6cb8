"""One try at putting a container's inputs on its node."""

import hashlib
from collections.abc import Callable, Generator
from dataclasses import replace

from crunch_run.frames import Frame
from crunch_run.protocol import Json
from crunch_run.staging import archive, patterns
from dispatcher.model.container import Container
from dispatcher.model.files import Input
from dispatcher.model.mirror import absolute, needs_mirror
from dispatcher.scheduler.staging.means import Means
from dispatcher.scheduler.staging.talk import Talk, naming
from dispatcher.storage import local_inputs
from dispatcher.storage.errors import TransferFailed
from dispatcher.storage.local_inputs import Parcel
from dispatcher.storage.roots import HttpUrl, LocalPath, S3Location
from dispatcher.storage.s3 import DEFAULT_MODE, S3Object
from dispatcher.storage.s3_calls import Missing


class Delivery:
    def __init__(self, means: Means, talk: Talk, container: Container) -> None:
        self._means = means
        self._talk = talk
        self._container = container

    async def deliver(self, attempt_id: str, tell: Callable[[str], None]) -> None:
        """Raises TransferFailed or NodeError."""
        inputs = self._container.spec.inputs
        mirrored = needs_mirror(self._container.spec)
        with naming("the inputs"):
            await self._talk.ask({"op": "begin", "attempt": attempt_id})
        for number, entry in enumerate(inputs, start=1):
            tell(f"staging input {number} of {len(inputs)}")
            with naming(f"input {entry.url or entry.path!r}"):
                on_node = replace(entry, path=absolute(entry.path)[1:]) if mirrored else entry
                if not await self._place(on_node) and not entry.optional:
                    raise TransferFailed("it does not exist")
        with naming("the inputs"):
            await self._talk.ask({"op": "finish"})

    async def _place(self, entry: Input) -> bool:
        if entry.url is None:
            content = (entry.content or "").encode(errors="surrogateescape")
            await self._talk.ask({"op": "content", "path": entry.path}, content)
            return True
        roots = self._means.roots(self._container.owner)
        match await self._means.on_disk(roots.check, entry.url, False):
            case LocalPath() as path:
                parcels = await self._means.on_disk(local_inputs.parcels, roots, entry.url, path)
                for parcel in parcels:
                    await self._send(entry, parcel)
                return bool(parcels)
            case S3Location() as location:
                objects = await self._objects(location)
                for found in objects:
                    await self._have_fetched(entry, found)
                return bool(objects)
            case HttpUrl(url):
                # A server need not tell versions apart, so a download serves one submission.
                key = _key(url, self._container.submission)
                request = _file_request(entry, "", key, None, DEFAULT_MODE)
                await self._talk.ask({**request, "url": url, "optional": entry.optional})
                return True

    async def _send(self, entry: Input, parcel: Parcel) -> None:
        first = parcel.items[0]
        if parcel.large:
            request = _file_request(entry, first.name, parcel.key, first.size, first.mode)
            request["mtime_ns"] = first.mtime_ns
        else:
            if not first.is_directory:
                _require_a_name(entry.path)
            request = {"op": "archive", "path": entry.path}
            request |= {"key": parcel.key, "size": parcel.disk_bytes}
        if "wanted" not in await self._talk.ask(request):
            return
        frames = _plain(parcel) if parcel.large else archive.pack(parcel.items)
        try:
            async with self._means.flows:
                while frame := await self._means.on_disk(next, frames, None):
                    await self._talk.send(*frame)
        finally:
            frames.close()
        await self._talk.ask({"end": True})

    async def _objects(self, location: S3Location) -> list[S3Object]:
        try:
            return await self._means.s3.objects(location)
        except Missing:
            wild = patterns.split(location.key)
        if wild is None:
            return []
        prefix, glob = wild
        try:
            below = await self._means.s3.objects(replace(location, key=prefix).child(""))
        except Missing:
            return []
        return [found for found in below if glob.selects(found.name)]

    async def _have_fetched(self, entry: Input, found: S3Object) -> None:
        version = found.etag or self._container.submission
        key = _key(str(found.location), version, found.size)
        request = _file_request(entry, found.name, key, found.size, found.mode)
        url = await self._means.s3.sign_get(found)
        await self._talk.ask({**request, "url": url, "etag": found.etag, "signed": True})


def _plain(parcel: Parcel) -> Generator[Frame, None, None]:
    for chunk in archive.chunks(parcel.items[0]):
        yield Frame({}, chunk)


def _file_request(entry: Input, name: str, key: str, size: int | None, mode: int) -> Json:
    path = f"{entry.path}/{name}" if name else _require_a_name(entry.path)
    return {"op": "file", "path": path, "key": key, "size": size, "mode": mode}


def _require_a_name(path: str) -> str:
    if path == ".":
        raise TransferFailed("it is a file, so its path must be a name, not the work directory")
    return path


def _key(*identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()
