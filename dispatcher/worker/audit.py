"""Compares what is stored with a fresh listing of each cloud and a fresh report of each node."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from dispatcher.drivers.protocol import CloudError, Instance, Status
from dispatcher.model.container import Container
from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.worker.fleet import Fleet
from dispatcher.worker.node import NodeError, Phase
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Stage
from dispatcher.worker.states import BOOTING, SHUTDOWN
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

DEADLINE_S = 60.0
SECOND_LOOK_S = 1.0
LOOK_GAP_S = 0.1

Unfinished = Mapping[str, Container]
"""The queue's, by uuid."""


class Kind(StrEnum):
    CLOUD_SILENT = "cloud_silent"
    INSTANCE_UNRECORDED = "instance_unrecorded"
    INSTANCE_MISSING = "instance_missing"
    INSTANCE_STOPPED = "instance_stopped"
    TAGS = "tags"
    NODE_SILENT = "node_silent"
    ATTEMPT_UNKNOWN = "attempt_unknown"
    ATTEMPT_MISSING = "attempt_missing"
    RESULT_UNHEARD = "result_unheard"
    USAGE = "usage"
    DATABASE_DAMAGED = "database_damaged"


@dataclass(frozen=True, slots=True)
class Difference:
    kind: Kind
    cloud: str
    instance: str | None = None
    container: str | None = None
    attempt: str | None = None
    detail: str = field(default="", compare=False)


async def differences(unfinished: Unfinished, pool: Pool) -> list[Difference]:
    """Changes nothing. One cloud's trouble hides nothing of another's."""
    found = await asyncio.gather(*(_lasting(unfinished, fleet) for fleet in pool.fleets.values()))
    return [difference for some in found for difference in some]


async def reconcile(pool: Pool) -> None:
    """Do now what a start does: list each cloud, and then probe each node."""
    if tasks := [pool.context.tasks.spawn(_reconcile(f)) for f in pool.fleets.values()]:
        await asyncio.wait(tasks, timeout=DEADLINE_S)


async def _reconcile(fleet: Fleet) -> None:
    await fleet.lister.list_now()
    began_at = now()
    failures = {worker: worker.probe_failures for worker in fleet.workers.values()}
    for worker in failures:
        worker.recount()
        worker.probe_soon()

    def awaited(worker: Worker) -> bool:
        answered = (worker.answered_at or 0) > began_at
        return _has_node(worker) and not answered and worker.probe_failures <= failures[worker]

    while any(map(awaited, failures)) and now() - began_at < DEADLINE_S:
        await asyncio.sleep(LOOK_GAP_S)


async def _lasting(unfinished: Unfinished, fleet: Fleet) -> list[Difference]:
    """Work goes on while we look, so only what two looks agree on is a difference."""
    first = set(await _look(unfinished, fleet))
    if not first:
        return []
    await asyncio.sleep(SECOND_LOOK_S)
    return [difference for difference in await _look(unfinished, fleet) if difference in first]


async def _look(unfinished: Unfinished, fleet: Fleet) -> list[Difference]:
    nodes = [_on_node(unfinished, worker) for worker in fleet.workers.values() if _has_node(worker)]
    found = await asyncio.gather(_in_cloud(fleet), *nodes)
    return [difference for some in found for difference in some]


def _has_node(worker: Worker) -> bool:
    return worker.record.instance_id is not None and worker.state not in (BOOTING, SHUTDOWN)


async def _in_cloud(fleet: Fleet) -> list[Difference]:
    records = [r for r in await fleet.cloud.context.records.live() if r.cloud == fleet.cloud.name]
    try:
        async with asyncio.timeout(DEADLINE_S):
            seen = {instance.id: instance for instance in await fleet.cloud.instances()}
            for record in records:
                # Listings lag, so an instance that is left out is asked for by its id.
                id_ = None if record.shutdown_reason else record.instance_id
                if id_ and id_ not in seen and (instance := await fleet.cloud.lookup(id_)):
                    seen[id_] = instance
    except (CloudError, TimeoutError) as error:
        return [Difference(Kind.CLOUD_SILENT, fleet.cloud.name, detail=str(error) or "no answer")]
    return [
        Difference(kind, fleet.cloud.name, instance_id, detail=detail)
        for kind, instance_id, detail in _compare_instances(fleet, records, seen)
    ]


def _compare_instances(
    fleet: Fleet, records: list[InstanceRecord], seen: dict[str, Instance]
) -> Iterator[tuple[Kind, str, str]]:
    recorded = {record.instance_id for record in records}
    on_order = {record.token for record in records if record.instance_id is None}
    for id_, instance in seen.items():
        ours = id_ in recorded or fleet.cloud.tags.token(instance.tags) in on_order
        if not ours and instance.status is not Status.TERMINATED:
            yield Kind.INSTANCE_UNRECORDED, id_, "it bears our tag, but we have no record of it"
    for record in records:
        if record.instance_id is None or record.shutdown_reason is not None:
            continue
        id_, found = record.instance_id, seen.get(record.instance_id)
        if found is None or found.status is Status.TERMINATED:
            yield Kind.INSTANCE_MISSING, id_, "it is in our records, but not in the cloud"
        elif found.status is not Status.ALIVE:
            yield Kind.INSTANCE_STOPPED, id_, f"the cloud shows it {found.status}"
        elif wrong := [
            f"{key} is {found.tags.get(key)!r}, not {value!r}"
            for key, value in fleet.cloud.tags.changeable(record).items()
            if found.tags.get(key) != value
        ]:
            yield Kind.TAGS, id_, "; ".join(wrong)


async def _on_node(unfinished: Unfinished, worker: Worker) -> list[Difference]:
    difference = partial(Difference, cloud=worker.record.cloud, instance=worker.record.instance_id)
    found = []
    if (recorded := (worker.used, worker.slots_used)) != (summed := worker.sum_of_runs()):
        detail = f"its usage is recorded as {recorded}, and its containers come to {summed}"
        found.append(difference(Kind.USAGE, detail=detail))
    running = [run for run in worker.runs.values() if run.stage is Stage.RUNNING]
    try:
        report = await worker.node.report(held=worker.record.intent is Intent.HOLD)
    except NodeError as error:
        return [*found, difference(Kind.NODE_SILENT, detail=str(error))]
    statuses = {status.attempt_id: status for status in report.attempts}
    for status in statuses.values():
        container = unfinished.get(status.container_uuid)
        attempt = container.open_attempt if container else None
        run = worker.runs.get(status.attempt_id)
        about = partial(difference, container=status.container_uuid, attempt=status.attempt_id)
        if attempt is None or attempt.id != status.attempt_id:
            detail = f"it is {status.phase} on the node, and the queue has no such open attempt"
            found.append(about(Kind.ATTEMPT_UNKNOWN, detail=detail))
        elif status.phase is Phase.FINISHED and run and run.stage is not Stage.OVER:
            found.append(about(Kind.RESULT_UNHEARD, detail="it has ended, and we had not heard"))
    for run in running:
        if run.attempt_id not in statuses and run.stage is Stage.RUNNING:
            about = partial(difference, container=run.container_uuid, attempt=run.attempt_id)
            found.append(
                about(Kind.ATTEMPT_MISSING, detail="we have it as running; the node lacks it")
            )
    return found
