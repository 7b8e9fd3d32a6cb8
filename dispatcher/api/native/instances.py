"""The native routes for workers."""

from aiohttp import web

from dispatcher.api.core import CORE
from dispatcher.api.replies import Json, instance_reply
from dispatcher.api.streams import send_items
from dispatcher.config.sections.cloud import LOOPBACK
from dispatcher.model.errors import NotFound
from dispatcher.worker.rollout import type_of
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.views import view_of_gone
from dispatcher.worker.worker import Worker

routes = web.RouteTableDef()


@routes.get("/api/v1/instances", allow_head=False)
async def list_instances(request: web.Request) -> web.StreamResponse:
    views = sorted(request.app[CORE].pool.views(), key=lambda view: view.created_at)
    return await send_items(request, map(instance_reply, views))


@routes.get("/api/v1/instances/{id}")
async def show(request: web.Request) -> web.Response:
    core, name = request.app[CORE], request.match_info["id"]
    if worker := next((w for w in core.pool.workers() if w.record.instance_id == name), None):
        reply = instance_reply(worker.view()) | {"gone": False, "ssh": _login(worker)}
    elif record := await core.pool.context.records.find(name):
        kind = record.bought_as or type_of(record, core.config().types.get(record.instance_type))
        reply = instance_reply(view_of_gone(record, kind)) | {"gone": True, "ssh": None}
    else:
        raise NotFound(f"there is no instance {name!r}")
    return web.json_response(reply)


def _login(worker: Worker) -> Json | None:
    """None unless we know who should answer. Nothing here is secret."""
    if not (worker.instance and (node := worker.instance.endpoint)) or worker.state is SHUTDOWN:
        return None
    host_key = worker.record.host_key or node.host_key
    if not (host_key or node.known_hosts):
        return None
    gate = worker.settings.bastion
    return {
        "host": node.host,
        "port": node.port,
        "user": node.user,
        "host_key": host_key,
        "known_hosts": node.known_hosts and str(node.known_hosts),
        "public_key": worker.context.public_key,
        "has_shell": worker.settings.driver != LOOPBACK,
        "bastion": gate
        and {
            "host": gate.address.host,
            "port": gate.address.port or 22,
            "user": gate.user,
            "known_hosts": str(gate.known_hosts),
        },
    }
