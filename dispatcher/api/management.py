"""The management routes of arvados-dispatch-cloud, under its names."""

from aiohttp import web

from dispatcher.api.actions import DETAILS
from dispatcher.api.auth import HEALTH_PATH, caller
from dispatcher.api.core import CORE
from dispatcher.api.intake import requests
from dispatcher.api.management_replies import container_entries, instance_entry
from dispatcher.api.monitoring.traffic import TRAFFIC
from dispatcher.api.native.containers import CANCELLED_BY_REQUEST
from dispatcher.api.wire.bodies import read_form
from dispatcher.api.wire.pacing import paced
from dispatcher.api.wire.streams import send_encoded_items, send_items
from dispatcher.model.container import ADMIN, Container, State
from dispatcher.model.errors import InvalidInput, NotFound
from dispatcher.model.instance import Intent

_PREFIX = "/arvados/v1/dispatch"
_STATE_ORDER = {State.RUNNING: 0, State.LOCKED: 1, State.QUEUED: 2}

routes = web.RouteTableDef()


@routes.get(HEALTH_PATH)
async def health(request: web.Request) -> web.Response:
    problems = list(map(str, request.app[CORE].failures()))
    if problems and caller(request) != ADMIN:
        problems = ["only the admin is told why"]
    if problems:
        return web.json_response({"health": "ERROR", "error": "; ".join(problems)})
    return web.json_response({"health": "OK"})


@routes.get("/_inspect/requests")
async def list_requests(request: web.Request) -> web.Response:
    return web.json_response(request.app[TRAFFIC].in_flight())


@routes.get(f"{_PREFIX}/containers", allow_head=False)
async def list_containers(request: web.Request) -> web.StreamResponse:
    core = request.app[CORE]
    # The queue is in order of submission, so only the ranks need the sort, which cannot pause.
    ranks: dict[tuple[int, int], list[Container]] = {}
    async for container in paced(list(core.queue.unfinished.values())):
        rank = _STATE_ORDER[container.state], -container.spec.priority
        ranks.setdefault(rank, []).append(container)
    ordered = (container for rank in sorted(ranks) for container in ranks[rank])
    return await send_encoded_items(request, container_entries(ordered, core))


@routes.get(f"{_PREFIX}/container")
async def show_container(request: web.Request) -> web.Response:
    core = request.app[CORE]
    uuid = request.query.get("container_uuid", "")
    if (container := core.queue.unfinished.get(uuid)) is None:
        raise NotFound(f"container_uuid: {uuid!r} is not in the queue")
    return web.json_response(text=next(container_entries([container], core)))


@routes.post(f"{_PREFIX}/containers/kill")
async def kill_container(request: web.Request) -> web.Response:
    core = request.app[CORE]
    uuid, reason = await _subject_and_reason(request, "container_uuid")
    container = core.queue.unfinished.get(uuid)
    if container is None or container.open_attempt is None:
        raise NotFound(f"container_uuid: {uuid!r} is not on an instance")
    await core.kill(uuid, reason or CANCELLED_BY_REQUEST)
    return web.Response()


# `arvados-server instance list` asks with a doubled slash.
@routes.get(f"/{_PREFIX}/instances", allow_head=False)
@routes.get(f"{_PREFIX}/instances", allow_head=False)
async def list_instances(request: web.Request) -> web.StreamResponse:
    views = request.app[CORE].pool.views()
    ordered = sorted(views, key=lambda view: (view.instance_id or "", view.instance_type.name))
    return await send_items(request, map(instance_entry, ordered))


@routes.post(_PREFIX + "/instances/{intent:hold|drain|run}")
async def set_intent(request: web.Request) -> web.Response:
    instance_id, _ = await _subject_and_reason(request, "instance_id")
    await request.app[CORE].pool.set_intent(instance_id, Intent(request.match_info["intent"]))
    return web.Response()


@routes.post(f"{_PREFIX}/instances/kill")
async def kill_instance(request: web.Request) -> web.Response:
    instance_id, reason = await _subject_and_reason(request, "instance_id")
    await request.app[CORE].pool.kill(instance_id, reason or "killed by request")
    return web.Response()


async def _subject_and_reason(request: web.Request, key: str) -> tuple[str, str]:
    form = await read_form(request)
    request[DETAILS] = {name: form[name][:200] for name in (key, "reason") if form.get(name)}
    if not form.get(key):
        raise InvalidInput(f"{key}: required, in the query or in a form")
    return form[key], requests.parse(requests.Cancellation, {"reason": form.get("reason")}).reason
