"""The routes by which `run` uploads its inputs and downloads its outputs."""

import asyncio
import errno
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from typing_extensions import TypedDict

from crunch_run.protocol import Refused
from crunch_run.staging import archive
from dispatcher.api.auth import caller
from dispatcher.api.core import PARTS, Parts
from dispatcher.api.intake import fields, requests
from dispatcher.api.replies import NothingJson
from dispatcher.api.routing import BYTES, Route, any_user
from dispatcher.api.streams import STREAMS, paced
from dispatcher.model.errors import Conflict, DispatchError, InvalidInput, StorageFull
from dispatcher.model.units import format_size
from dispatcher.storage.protocol import TransferFailed
from dispatcher.storage.roots import TRANSFER_ID, Roots, area_name, roots_for
from dispatcher.storage.transfers.areas import Areas
from dispatcher.storage.transfers.body import BodyReceiver, Expected, packed, shared_mark

T = TypeVar("T")
Args = TypeVarTuple("Args")
AREA = f"/api/v1/transfers/{{id:{TRANSFER_ID}}}"
AT_ONCE = 8
SILENCE_MAX_S = 120
SWEEP_S = 60

log = structlog.get_logger()


class Room(requests.Request):
    bytes: fields.Offset = 0


class Wanted(requests.Request):
    path: str
    outputs: tuple[str, ...] = ()


class Transfers:
    """Looks after the folders that hold the files of each `run`, called areas.

    It limits an area's size and the number of transfers at once. An area is removed only when no
    request and no unfinished container uses it.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._busy: Counter[str] = Counter()
        self._turns = asyncio.Semaphore(AT_ONCE)
        self.areas = Areas(parts.config().dispatch.state_dir)

    @asynccontextmanager
    async def turn(self, area: str) -> AsyncIterator["_Thread"]:
        self._busy[area] += 1
        try:
            async with self._turns:
                with closing(_Thread()) as thread:
                    yield thread
        finally:
            self._busy -= Counter([area])

    def check_size(self, area: str, size_bytes: int) -> None:
        """Blocks."""
        total = self.areas.uploaded_bytes(area) + size_bytes
        if total > (limit := self._parts.config().dispatch.transfers.max_bytes):
            text = (
                f"the upload is larger than Dispatch.Transfers.MaxSize, {format_size(limit)}: "
                "raise that, or put the data below one of Dispatch.StorageRoots"
            )
            raise web.HTTPRequestEntityTooLarge(limit, total, text=text)
        self.areas.check_room(size_bytes)

    async def sweep(self, areas: list[str]) -> None:
        in_use: set[str] = set()
        async for container in paced(list(self._parts.queue.unfinished.values()) if areas else []):
            spec = container.spec
            for url in [*(i.url or "" for i in spec.inputs), *(o.url for o in spec.outputs)]:
                if url.lower().startswith("transfer://"):
                    in_use.add(area_name(url.split("/")[2], container.owner))
        lifetime_s = self._parts.config().dispatch.transfers.lifetime_s
        await asyncio.to_thread(self.areas.sweep, areas, in_use | set(self._busy), lifetime_s)

    async def keep_sweeping(self) -> None:
        while True:
            lifetime_s = self._parts.config().dispatch.transfers.lifetime_s
            await asyncio.sleep(max(0.1, min(SWEEP_S, lifetime_s / 4)))
            try:
                await self.sweep(await asyncio.to_thread(self.areas.ids))
            except OSError as error:
                log.warning("cannot remove the files of a run", cause=error.strerror)


TRANSFERS = web.AppKey("transfers", Transfers)


def set_up(app: web.Application) -> None:
    async def sweeping(app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(app[TRANSFERS].keep_sweeping())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    app[TRANSFERS] = Transfers(app[PARTS])
    app.cleanup_ctx.append(sweeping)


class RootJson(TypedDict):
    path: str
    read_only: bool
    mark: str | None


class RootsJson(TypedDict):
    items: list[RootJson]


class AreaJson(TypedDict):
    url: str


@Route("GET", "/api/v1/transfers/roots", access=any_user, allow_head=True)
async def list_roots(request: web.Request) -> RootsJson:
    """List the storage roots that are folders.

    Lets a client find which of its paths the server sees too, and so need no copy.
    """
    config, user = request.app[PARTS].config(), caller(request)
    roots = [root for root in roots_for(config, user) if root.is_open_to(user)]

    def describe() -> list[RootJson]:
        paths = ((os.path.realpath(r.url), r.read_only) for r in roots if r.url.startswith("/"))
        return [{"path": p, "read_only": only, "mark": shared_mark(p)} for p, only in paths]

    return {"items": await asyncio.to_thread(describe)}


@Route("PUT", AREA, access=any_user)
async def create(request: web.Request, query: Room) -> AreaJson:
    """Make room for the files of a `run`."""
    transfers, area = request.app[TRANSFERS], _area(request)
    with _as_api_errors():
        await asyncio.to_thread(transfers.check_size, area, query.bytes)
        await asyncio.to_thread(transfers.areas.create, area)
    return {"url": f"transfer://{request.match_info['id']}/"}


@Route("DELETE", AREA, access=any_user)
async def release(request: web.Request) -> NothingJson:
    """Give that room up."""
    transfers, area = request.app[TRANSFERS], _area(request)
    with _as_api_errors():
        await asyncio.to_thread(transfers.areas.release, area)
        await transfers.sweep([area])
    return {}


@Route("PUT", f"{AREA}/files", access=any_user, required_query=("path",), takes_bytes=True)
async def upload(request: web.Request) -> NothingJson:
    """Upload an input."""
    transfers, area = request.app[TRANSFERS], _area(request)
    with _as_api_errors():
        async with transfers.turn(area) as thread:
            path = await thread.run(_path_of, request, request.query.get("path", ""))
            receiver = BodyReceiver(path, check_size=partial(transfers.check_size, area))
            try:
                while data := await _read(request):
                    await thread.run(receiver.feed, data)
                await thread.run(receiver.commit)
                await thread.run(transfers.areas.note_upload, area, path)
            finally:
                await asyncio.shield(thread.run(receiver.close))
    return {}


@Route("POST", f"{AREA}/download", access=any_user, reply=BYTES)
async def download(request: web.Request, body: Wanted) -> web.StreamResponse:
    """Download outputs."""
    transfers, area = request.app[TRANSFERS], _area(request)
    response = web.StreamResponse(headers={"Content-Type": BYTES})
    with _as_api_errors():
        async with transfers.turn(area) as thread:
            path = await thread.run(_path_of, request, body.path)
            expected = await thread.run(Expected, body.outputs)
            pieces = packed(await thread.run(transfers.areas.results, area, path, expected))
            async with request.app[STREAMS].open(request, response):
                while piece := await thread.run(lambda: next(pieces, None)):
                    async with asyncio.timeout(SILENCE_MAX_S):
                        await response.write(piece)
    return response


def _area(request: web.Request) -> str:
    return area_name(request.match_info["id"], caller(request))


def _path_of(request: web.Request, path: str) -> Path:
    roots = Roots(request.app[PARTS].config(), caller(request))
    return roots.in_transfer(f"transfer://{request.match_info['id']}/{path}").path


async def _read(request: web.Request) -> bytes:
    """In large pieces, since each costs a switch of threads."""
    try:
        async with asyncio.timeout(SILENCE_MAX_S):
            return await request.content.readexactly(archive.CHUNK_BYTES)
    except asyncio.IncompleteReadError as end:
        return end.partial
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError, TimeoutError):
        raise InvalidInput("body: cut short") from None


class _Thread:
    """One for each request, so that a clean-up runs after the work that a cancel left going."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "transfer")

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function, *args)


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except (Refused, TransferFailed) as error:
        raise InvalidInput(f"body: {error}") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull("the server's disk is full") from None
        kind = DispatchError if error.errno in (errno.EIO, errno.EMFILE) else Conflict
        raise kind(f"on the server: {error.strerror}") from None
