"""The management routes of arvados-dispatch-cloud, under its names."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from aiohttp import web

from dispatcher.api.actions import DETAILS
from dispatcher.api.auth import HEALTH_PATH, caller
from dispatcher.api.core import CORE, Core
from dispatcher.api.intake import requests
from dispatcher.api.intake.bodies import read_form
from dispatcher.api.monitoring.traffic import TRAFFIC
from dispatcher.api.native.containers import CANCELLED_BY_REQUEST
from dispatcher.api.replies import Json, timestamp
from dispatcher.api.status.counts import fit_key
from dispatcher.api.streams import paced, send_encoded_items, send_items
from dispatcher.model.container import ADMIN, Container, State
from dispatcher.model.errors import InvalidInput, NotFound
from dispatcher.model.instance import Intent
from dispatcher.model.instance_type import in_arvados_form
from dispatcher.model.resources import CENTI
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.states import WorkerState
from dispatcher.worker.views import WorkerView

_PREFIX = "/arvados/v1/dispatch"
_STATE_ORDER = {State.RUNNING: 0, State.LOCKED: 1, State.QUEUED: 2}

routes = web.RouteTableDef()
_ZERO_TIME = "0001-01-01T00:00:00Z"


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


def container_entries(containers: Iterable[Container], core: Core) -> Iterator[str]:
    if core.cluster is None:
        yield from _own_entries(containers, core.scheduler)
        return
    for container in containers:
        entry = _shared_part(container, core.scheduler)
        # It may have left the queue since the reply began.
        if record := core.cluster.record(container.uuid):
            entry["container"] = record
            entry["first_seen_at"] = timestamp(core.cluster.first_seen_at(container.uuid))
            running = record["state"] == State.RUNNING
            entry["scheduling_status"] = "" if running else core.scheduler.status(container)
            yield json.dumps(entry)


def _own_entries(containers: Iterable[Container], scheduler: Scheduler) -> Iterator[str]:
    """As JSON. Neighbours mostly differ in uuid and status alone, so the rest is encoded once."""
    for _, alike in groupby(containers, _all_that_is_shared):
        shared = ""
        for container in alike:
            if not shared:
                whole = json.dumps(_shared_part(container, scheduler))
                shared = whole.removeprefix('{"container": {').removesuffix("}")
            uuid, status = json.dumps(container.uuid), json.dumps(scheduler.status(container))
            yield f'{{"container": {{"uuid": {uuid}, {shared}, "scheduling_status": {status}}}'


def _all_that_is_shared(container: Container) -> tuple[object, ...]:
    spec = container.spec
    return fit_key(container), spec.priority, spec.steps[0].image, container.created_at


def _shared_part(container: Container, scheduler: Scheduler) -> Json:
    spec, need = container.spec, scheduler.need(container)
    return {
        "container": {
            "state": container.state,
            "priority": spec.priority,
            "container_image": spec.steps[0].image or "",
            "created_at": timestamp(container.created_at),
            "runtime_constraints": {
                "ram": spec.resources.ram_bytes,
                "vcpus": math.ceil(spec.resources.centi_cpus / CENTI),
                "keep_cache_ram": 0,
                "keep_cache_disk": 0,
                "gpu": {
                    "stack": "",
                    "driver_version": "",
                    "hardware_target": [],
                    "device_count": spec.resources.gpus,
                    "vram": 0,
                },
            },
            "scheduling_parameters": {"preemptible": spec.preemptible, "supervisor": False},
        },
        "instance_resources": {
            "VCPUs": math.ceil(need.centi_cpus / CENTI),
            "RAM": need.ram_bytes,
            "Scratch": need.scratch_bytes,
            "GPUs": need.gpus,
            "GPUVRAM": spec.gpu.vram_bytes if spec.gpu else 0,
        },
        "instance_types": [in_arvados_form(kind) for kind in scheduler.eligible(container)],
        "first_seen_at": timestamp(container.created_at),
    }


def instance_entry(view: WorkerView) -> Json:
    pending = view.instance_id is None
    return {
        "instance": view.instance_id or "",
        "address": view.address or "",
        "price": view.instance_type.price,
        "arvados_instance_type": view.instance_type.name,
        "provider_instance_type": view.instance_type.provider_type,
        "last_container_uuid": view.last_container or "",
        "last_busy": _ZERO_TIME if pending else timestamp(view.last_busy_at),
        "running_container_uuids": None if pending else sorted(view.containers),
        "worker_state": WorkerState.IDLE if view.state is WorkerState.HOLD else view.state,
        "idle_behavior": view.intent,
    }
