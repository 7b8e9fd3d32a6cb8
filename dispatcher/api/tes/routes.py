"""The TES routes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from dispatcher.api.auth import caller, whose
from dispatcher.api.intake import requests
from dispatcher.api.intake.rights import check_rights
from dispatcher.api.lookups import LOOKUPS
from dispatcher.api.native.containers import CANCELLED_BY_REQUEST
from dispatcher.api.parts import PARTS
from dispatcher.api.replies import Json
from dispatcher.api.tes import service_info
from dispatcher.api.tes.documents import NewTask
from dispatcher.api.tes.paths import BASES, OLD_BASE
from dispatcher.api.tes.queries import PAGE_SIZE, list_query, view_of
from dispatcher.api.tes.specs import spec_of
from dispatcher.api.tes.views import View, task_reply
from dispatcher.api.wire.bodies import read_json
from dispatcher.api.wire.pacing import paced
from dispatcher.api.wire.streams import STREAMS
from dispatcher.model.container import Container
from dispatcher.model.errors import InvalidInput, NotFound

_TASKS_READ_AT_ONCE = 32


async def create(request: web.Request) -> web.Response:
    parts, key, user = request.app[PARTS], requests.idempotency_key(request), caller(request)
    task = requests.parse(NewTask, await read_json(request))
    spec = spec_of(task, user, parts.config().dispatch.tes)
    try:
        await check_rights([spec], user, parts.config())
    except InvalidInput as error:
        raise type(error)(*(text.removeprefix("[0].") for text in error.problems)) from None
    [container] = await parts.queue.submit([spec], owner=user, idempotency_key=key)
    return web.json_response({"id": container.uuid})


async def show(request: web.Request) -> web.Response:
    view = view_of(request)
    return web.json_response(await _reply(request, await _named_task(request), view))


async def cancel(request: web.Request) -> web.Response:
    task = await _named_task(request)
    await request.app[PARTS].queue.cancel(task.uuid, CANCELLED_BY_REQUEST)
    return web.json_response({})


async def search(request: web.Request) -> web.StreamResponse:
    query, view = list_query(request), view_of(request)
    size = query.page_size or PAGE_SIZE
    before = int(query.page_token) if query.page_token else None
    wanted = replace(query.wanted, user=whose(request))
    found = await request.app[PARTS].queue.tasks.find(wanted, size + 1, before)
    page = found[:size]
    rest: Json = {"next_page_token": str(page[-1].sequence)} if len(found) > size else {}
    if view is View.MINIMAL:
        return web.json_response(rest | {"tasks": [{"id": t.uuid, "state": t.state} for t in page]})
    return await _send_tasks(request, [task.uuid for task in page], view, rest)


async def _send_tasks(
    request: web.Request, uuids: Sequence[str], view: View, rest: Json
) -> web.StreamResponse:
    """A few at a time, as a page of them with their logs may not fit in memory."""
    history = request.app[PARTS].queue.history
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    async with request.app[STREAMS].open(request, response):
        await response.write(json.dumps(rest | {"tasks": []}).removesuffix("]}").encode())
        separator = ""
        for start in range(0, len(uuids), _TASKS_READ_AT_ONCE):
            some = uuids[start : start + _TASKS_READ_AT_ONCE]
            stored = await history.by_uuid(some)
            async for task in paced(stored[uuid] for uuid in some if uuid in stored):
                text = json.dumps(await _reply(request, task, view))
                await response.write(f"{separator}{text}".encode())
                separator = ", "
        await response.write(b"]}")
    return response


async def _named_task(request: web.Request) -> Container:
    with suppress(NotFound):
        container = await request.app[LOOKUPS].get(requests.container_uuid(request))
        if container.spec.tes and whose(request) in (None, container.owner):
            return container
    raise NotFound(f"no task has the id {request.match_info['uuid']!a}")


async def _reply(request: web.Request, task: Container, view: View) -> Json:
    return await task_reply(task, view, request.app[PARTS], request.path.startswith(OLD_BASE))


routes = [
    route
    for base in BASES
    for route in (
        web.get(f"{base}/service-info", service_info.show),
        web.get(f"{base}/tasks/service-info", service_info.show_as_before_1_0),
        web.get(f"{base}/tasks", search, allow_head=False),
        web.post(f"{base}/tasks", create),
        web.get(f"{base}/tasks/{{uuid}}", show),
        web.post(f"{base}/tasks/{{uuid}}:cancel", cancel),
    )
]
