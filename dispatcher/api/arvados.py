"""The native routes with Arvados's queue: its containers can be read, and nothing more."""

import re

import structlog
from aiohttp import web

from dispatcher.api.core import CORE
from dispatcher.api.errors import error_reply
from dispatcher.api.intake import requests
from dispatcher.api.replies import container_reply
from dispatcher.api.streams import send_items
from dispatcher.model.errors import InvalidInput, NotFound
from dispatcher.scheduler.scheduler import Scheduler

log = structlog.get_logger()

routes = web.RouteTableDef()


@routes.get("/api/v1/containers", allow_head=False)
async def search(request: web.Request) -> web.StreamResponse:
    core, query = request.app[CORE], requests.parse_query(requests.ListQuery, request)
    if query.cursor is not None and not re.fullmatch(r"[0-9]{1,30}", query.cursor):
        raise InvalidInput("cursor: must be the `next` of an earlier page")
    found = [
        container
        for container in core.queue.unfinished.values()
        if (not query.state or container.state in query.state)
        and query.name in (None, container.spec.name)
        and query.submission in (None, container.submission)
        and query.user in (None, container.owner)
    ]
    sign = -1 if query.order == "newest" else 1
    left = [c for c in found if not query.cursor or sign * c.sequence > sign * int(query.cursor)]
    page = sorted(left, key=lambda container: sign * container.sequence)[: query.limit]
    cursor = str(page[-1].sequence) if 0 < len(page) < len(left) else None
    items = (container_reply(container, core.scheduler) for container in page)
    return await send_items(request, items, {"total": len(found), "next": cursor})


@routes.get("/api/v1/containers/{uuid}")
async def show(request: web.Request) -> web.StreamResponse:
    if requests.parse_query(requests.ShowQuery, request).wait:
        return await refuse(request)
    core, uuid = request.app[CORE], requests.container_uuid(request)
    if (container := core.queue.unfinished.get(uuid)) is None:
        raise NotFound(f"{uuid!r} is not in the queue; Arvados keeps the finished containers")
    return web.json_response(container_reply(container, core.scheduler))


@routes.route("*", "/{prefix:api/v1|ga4gh/tes/v1|v1}/{rest:.*}")
async def refuse(request: web.Request) -> web.Response:
    return error_reply(
        501,
        "this dispatcher serves an Arvados cluster, so it only lists containers and steers "
        "instances; submit, change and follow containers, and read their logs, through Arvados",
    )


async def kill_runner(scheduler: Scheduler, uuid: str, reason: str) -> None:
    """What becomes of the container is then for its runner and Arvados to say."""
    if run := scheduler.run_of(uuid):
        instance = run.worker.record.instance_id
        log.info("killing by request", container=uuid, instance=instance, reason=reason)
        run.kill()
