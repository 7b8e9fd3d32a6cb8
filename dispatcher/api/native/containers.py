"""The native routes for containers."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from dispatcher.api.auth import caller, known_owner
from dispatcher.api.core import PARTS
from dispatcher.api.intake import requests
from dispatcher.api.intake.bodies import read_json
from dispatcher.api.intake.rights import check_rights
from dispatcher.api.intake.specs import parse_specs
from dispatcher.api.lookups import LOOKUPS, WATCHES
from dispatcher.api.native.placement import SubmitQuery, submit_planned
from dispatcher.api.replies import container_reply
from dispatcher.api.streams import send_items
from dispatcher.model.container import Container
from dispatcher.model.errors import InvalidInput

CANCELLED_BY_REQUEST = "cancelled by request"

routes = web.RouteTableDef()


@routes.post("/api/v1/containers")
async def submit(request: web.Request) -> web.StreamResponse:
    parts, user = request.app[PARTS], caller(request)
    key, query = requests.idempotency_key(request), requests.parse_query(SubmitQuery, request)
    limits = query.limits
    body = await read_json(request)
    is_list = isinstance(body, list)
    specs = await parse_specs(body, parts.config().dispatch.environments)
    del body
    try:
        await check_rights(specs, user, parts.config())
        if ask := query.ask(len(specs)):
            stored = await submit_planned(parts, specs, ask, user, key, limits)
        else:
            stored = await parts.queue.submit(specs, owner=user, idempotency_key=key, limits=limits)
    except InvalidInput as error:
        if is_list:
            raise
        raise type(error)(*(text.removeprefix("[0].") for text in error.problems)) from None
    return await send_items(request, (container_reply(c, parts.scheduler) for c in stored))


@routes.get("/api/v1/containers", allow_head=False)
async def search(request: web.Request) -> web.StreamResponse:
    parts = request.app[PARTS]
    query = requests.parse_query(requests.ListQuery, request)
    page = await parts.queue.reader.search(
        states=query.state,
        name=query.name,
        submission=query.submission,
        owner=known_owner(request, query.user),
        limit=query.limit,
        cursor=query.cursor,
        newest_first=query.order == "newest",
    )
    items = (container_reply(container, parts.scheduler) for container in page.items)
    return await send_items(request, items, {"total": page.total, "next": page.next})


@routes.get("/api/v1/containers/{uuid}")
async def show(request: web.Request) -> web.Response:
    wait_s = requests.parse_query(requests.ShowQuery, request).wait if request.query_string else 0
    uuid = requests.container_uuid(request)
    if not wait_s:
        return _reply(request, await request.app[LOOKUPS].get(uuid))
    async with request.app[WATCHES].open(uuid) as watch:
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not (watch.container.state.final or watch.closed):
                    await watch.wait()
        return _reply(request, watch.container)


@routes.patch("/api/v1/containers/{uuid}")
async def update(request: web.Request) -> web.Response:
    change = requests.parse(requests.Change, await read_json(request))
    if not change.model_fields_set:
        raise InvalidInput(f"body: give at least one of {', '.join(requests.Change.model_fields)}")
    parts, uuid = request.app[PARTS], requests.container_uuid(request)
    amounts = change.amounts()
    old, bind = parts.queue.unfinished.get(uuid), change.cpu_bind
    if old and old.open_attempt and (amounts or bind is not None):
        wanted = old.spec.resources._replace(**amounts)
        await parts.scheduler.resize(old, wanted, old.spec.cpu_bind if bind is None else bind)
        if change.priority is None:
            return _reply(request, await request.app[LOOKUPS].get(uuid))
        amounts, bind = {}, None
    elif old and amounts:
        # A slip here would end a container that its owner means to keep.
        spec = replace(old.spec, resources=old.spec.resources._replace(**amounts))
        if why := parts.scheduler.misfit(replace(old, spec=spec)):
            raise InvalidInput(f"body: no instance type would fit: {why}")
    container = await parts.queue.update(uuid, priority=change.priority, cpu_bind=bind, **amounts)
    return _reply(request, container)


@routes.post("/api/v1/containers/{uuid}/cancel")
async def cancel(request: web.Request) -> web.Response:
    body = await read_json(request) if request.body_exists else dict(request.query)
    reason = requests.parse(requests.Cancellation, body).reason or CANCELLED_BY_REQUEST
    container = await request.app[PARTS].queue.cancel(requests.container_uuid(request), reason)
    return _reply(request, container)


def _reply(request: web.Request, container: Container) -> web.Response:
    return web.json_response(container_reply(container, request.app[PARTS].scheduler))
