"""The native routes for workers."""

from collections.abc import Iterable

from aiohttp import web
from typing_extensions import TypedDict

from dispatcher.api.core import CORE
from dispatcher.api.replies import (
    InstanceEventJson,
    InstanceJson,
    instance_reply,
)
from dispatcher.api.routing import (
    Route,
)
from dispatcher.config.sections.cloud import LOOPBACK
from dispatcher.model.errors import NotFound
from dispatcher.worker.rollout import type_of
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.views import view_of_gone
from dispatcher.worker.worker import Worker


class InstancesJson(TypedDict):
    items: Iterable[InstanceJson]


class HopJson(TypedDict):
    host: str
    port: int
    user: str
    known_hosts: str | None


class LoginJson(HopJson):
    host_key: str | None
    public_key: str
    has_shell: bool
    bastion: HopJson | None


class InstanceDetailJson(InstanceEventJson):
    ssh: LoginJson | None


@Route("GET", "/api/v1/instances")
async def list_instances(request: web.Request) -> InstancesJson:
    """List workers, with their history. Oldest first."""
    views = sorted(request.app[CORE].pool.views(), key=lambda view: view.created_at)
    return {"items": map(instance_reply, views)}


@Route("GET", "/api/v1/instances/{id}", allow_head=True)
async def show(request: web.Request) -> InstanceDetailJson:
    """Show a worker, even one that is gone."""
    core, name = request.app[CORE], request.match_info["id"]
    if worker := next((w for w in core.pool.workers() if w.record.instance_id == name), None):
        return {**instance_reply(worker.view()), "gone": False, "ssh": _login(worker)}
    if record := await core.pool.context.records.find(name):
        kind = record.bought_as or type_of(record, core.config().types.get(record.instance_type))
        return {**instance_reply(view_of_gone(record, kind)), "gone": True, "ssh": None}
    raise NotFound(f"there is no instance {name!r}")


def _login(worker: Worker) -> LoginJson | None:
    """None unless we can verify the host's key. Nothing here is secret."""
    if not (worker.instance and (node := worker.instance.endpoint)) or worker.state is SHUTDOWN:
        return None
    host_key = worker.record.host_key or node.host_key
    if not (host_key or node.known_hosts):
        return None
    bastion = worker.settings.bastion
    return {
        "host": node.host,
        "port": node.port,
        "user": node.user,
        "host_key": host_key,
        "known_hosts": str(node.known_hosts) if node.known_hosts else None,
        "public_key": worker.context.public_key,
        "has_shell": worker.settings.driver != LOOPBACK,
        "bastion": None
        if bastion is None
        else {
            "host": bastion.address.host,
            "port": bastion.address.port or 22,
            "user": bastion.user,
            "known_hosts": str(bastion.known_hosts),
        },
    }
