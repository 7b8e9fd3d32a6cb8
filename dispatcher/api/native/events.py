"""Changes, as server-sent events."""

import asyncio
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from aiohttp import web

from dispatcher.api.auth import whose
from dispatcher.api.core import PARTS
from dispatcher.api.intake import requests
from dispatcher.api.replies import container_reply, instance_reply
from dispatcher.api.streams import STREAMS, cut, paced
from dispatcher.model.container import Container
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.views import WorkerView

BACKLOG_MAX = 250_000
"""Above the largest submission, which arrives as one burst."""
KEEPALIVE_S = 15

Change = Container | tuple[WorkerView, bool]

routes = web.RouteTableDef()


class _Backlog:
    """What one reader has yet to be sent. It holds references; rendering waits for the reader."""

    def __init__(self, request: web.Request, submission: str | None) -> None:
        self._request = request
        self._submission = submission
        self._owner = whose(request)
        self._changes: deque[Change] = deque()
        self.filled = asyncio.Event()

    def add_containers(self, containers: Sequence[Container]) -> None:
        visible = (c for c in containers if self._owner in (None, c.owner))
        self._add(c for c in visible if self._submission in (None, c.submission))

    def add_worker(self, view: WorkerView, gone: bool) -> None:
        if self._owner is None:
            self._add([(view, gone)])

    def drain(self) -> Iterator[Change]:
        while self._changes:
            yield self._changes.popleft()
        self.filled.clear()

    def _add(self, changes: Iterable[Change]) -> None:
        self._changes.extend(changes)
        if len(self._changes) > BACKLOG_MAX:
            self._changes.clear()
            cut(self._request)
        elif self._changes:
            self.filled.set()


@routes.get("/api/v1/events", allow_head=False)
async def stream_events(request: web.Request) -> web.StreamResponse:
    parts = request.app[PARTS]
    backlog = _Backlog(request, requests.parse_query(requests.EventQuery, request).submission)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    # Subscribing comes first, so a client that has the headers can list and miss nothing.
    stop_containers = parts.queue.subscribe(backlog.add_containers)
    stop_workers = parts.pool.watch(backlog.add_worker)
    try:
        async with request.app[STREAMS].open(request, response):
            await _send(backlog, response, parts.scheduler)
    finally:
        stop_containers()
        stop_workers()
    return response


async def _send(backlog: _Backlog, response: web.StreamResponse, scheduler: Scheduler) -> None:
    while True:
        try:
            async with asyncio.timeout(KEEPALIVE_S):
                await backlog.filled.wait()
        except TimeoutError:
            await response.write(b": keepalive\n\n")
        async for change in paced(backlog.drain()):
            await response.write(_event(change, scheduler))


def _event(change: Change, scheduler: Scheduler) -> bytes:
    if isinstance(change, Container):
        kind, data = "container", container_reply(change, scheduler)
    else:
        view, gone = change
        kind, data = "instance", {**instance_reply(view), "gone": gone}
    return f"event: {kind}\ndata: {json.dumps(data)}\n\n".encode()
