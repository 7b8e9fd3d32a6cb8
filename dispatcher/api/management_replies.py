"""Containers and workers as arvados-dispatch-cloud shows them."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import groupby

from dispatcher.api.core import Core
from dispatcher.api.monitoring.census import likeness_of
from dispatcher.api.replies import Json, timestamp
from dispatcher.model.container import Container, State
from dispatcher.model.instance_type import in_arvados_form
from dispatcher.model.resources import CENTI
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.states import WorkerState
from dispatcher.worker.views import WorkerView

_ZERO_TIME = "0001-01-01T00:00:00Z"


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
    return likeness_of(container), spec.priority, spec.steps[0].image, container.created_at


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
