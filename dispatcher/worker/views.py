"""A worker as the API shows it. Times are seconds since the epoch."""

from dataclasses import dataclass, replace

from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.resources import Resources
from dispatcher.worker.states import WorkerState


@dataclass(frozen=True, slots=True)
class Move:
    at: float
    state: WorkerState
    reason: str


@dataclass(frozen=True, slots=True)
class WorkerView:
    instance_id: str | None
    """None while the create call is pending."""
    cloud: str
    address: str | None
    instance_type: InstanceType
    state: WorkerState
    intent: Intent
    user: str | None
    """With `Isolation: user`, whose work alone it takes."""
    used: Resources
    containers: tuple[str, ...]
    last_container: str | None
    created_at: float
    last_busy_at: float
    probe_age_s: float | None
    """Since the last good probe, or None if there has been none."""
    problem: str | None
    """Why the last probe failed, if it did."""
    reason: str
    """Why it was bought."""
    history: tuple[Move, ...]


def view_of_gone(record: InstanceRecord, kind: InstanceType) -> WorkerView:
    """Of its history, only the first boot and the end are stored."""
    moves = (
        (record.created_at, WorkerState.BOOTING, record.reason),
        (record.ready_at, WorkerState.IDLE, "it answered its first probe"),
        (record.gone_at, WorkerState.SHUTDOWN, record.shutdown_reason or "it was given up"),
    )
    history = tuple(Move(at, state, reason) for at, state, reason in moves if at is not None)
    return WorkerView(
        instance_id=record.instance_id,
        cloud=record.cloud,
        address=None,
        instance_type=replace(kind, price=record.price),
        state=WorkerState.SHUTDOWN,
        intent=record.intent,
        user=None if record.owned else record.user,
        used=Resources(),
        containers=(),
        last_container=None,
        created_at=record.created_at,
        last_busy_at=history[-1].at,
        probe_age_s=None,
        problem=None,
        reason=record.reason,
        history=history,
    )
