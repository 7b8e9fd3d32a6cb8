"""A VM as a row of the timeline, whether it lives or is gone. Times are seconds since the epoch."""

import math
from collections.abc import Iterator, Mapping

from dispatcher.api.dashboard.recent import STAYS_MAX, Recent, Stay
from dispatcher.api.replies import Json
from dispatcher.model.container import Container
from dispatcher.model.instance import InstanceRecord
from dispatcher.worker.states import BOOTING
from dispatcher.worker.worker import Worker

GONE = "gone"

Vm = Worker | InstanceRecord
Move = tuple[float, str, str]


def record_of(vm: Vm) -> InstanceRecord:
    return vm.record if isinstance(vm, Worker) else vm


def problem_of(vm: Vm) -> str | None:
    """A VM that boots is expected not to answer."""
    return vm.problem or vm.low_disk if isinstance(vm, Worker) and vm.state is not BOOTING else None


def words_of(vm: Vm) -> str:
    """What a filter searches."""
    record = record_of(vm)
    state = f"{vm.state} {record.intent}" if isinstance(vm, Worker) else GONE
    return f"{record.instance_id} {record.instance_type} {record.cloud} {state}".lower()


def row(
    vm: Vm, recent: Recent, unfinished: Mapping[str, Container], since: float, pixel_s: float = 0
) -> Json:
    record = record_of(vm)
    # A static host keeps its id from one lease to the next.
    begin, end = max(since, record.created_at), record.gone_at or math.inf
    stays = [
        s for s in recent.stays_on(record.instance_id) if (s.end or 0) >= begin and s.start < end
    ]
    if pixel_s:
        # Those that would be drawn on top of each other count as one.
        alike = {(s.start // pixel_s, (s.end or 0) // pixel_s, s.ending): s for s in stays}
        stays = [s for s in stays if (s.end or 0) - s.start > pixel_s]
        stays += (s for s in alike.values() if (s.end or 0) - s.start <= pixel_s)
    if isinstance(vm, Worker):
        for run in list(vm.runs.values())[:STAYS_MAX]:
            container = unfinished.get(run.container_uuid)
            if container and container.open_attempt:
                stays.append(Stay.of(container, container.open_attempt))
    return {
        "id": record.instance_id,
        "instance_type": record.instance_type,
        "state": vm.state if isinstance(vm, Worker) else GONE,
        "idle_behavior": record.intent,
        "problem": problem_of(vm),
        "gone_at": record.gone_at,
        "moves": list(_moves(vm)),
        "stays": sorted(stays, key=lambda stay: stay.start),
    }


def _moves(vm: Vm) -> Iterator[Move]:
    """The record fills in what came before the moves that we still have."""
    record = record_of(vm)
    known = record.last_moves
    if isinstance(vm, Worker):
        known = tuple((move.at, move.state.value, move.reason) for move in vm.history)
    first_at, first_state, _ = known[0] if known else (math.inf, "", "")
    if first_state != BOOTING:
        yield record.created_at, BOOTING, record.reason
        if record.ready_at is not None and record.ready_at < first_at - 1:
            yield record.ready_at, "ready", "its moves from here to the next are not kept"
    yield from known
    if record.gone_at is not None:
        yield record.gone_at, GONE, record.shutdown_reason or ""
