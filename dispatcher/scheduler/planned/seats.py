"""The room that accepted plans hold on each worker, until their containers are on it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.model.container import Container
from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.backlog import Backlog, Lane
from dispatcher.scheduler.policy.fit import Options
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.runtimes import family_of
from dispatcher.worker.timing import now

SEATED_IDLE_S = 86400.0
"""A worker must not idle out under a plan. Its timer is set again when the seat closes."""


class Purchase(NamedTuple):
    kind: InstanceType
    secret: str
    """It gives the worker's token, which the containers are stored with before it is bought."""
    due_at: float


@dataclass(slots=True)
class Seat:
    waiting: Backlog = field(default_factory=Backlog)
    promised: dict[Lane, tuple[Container, int]] = field(default_factory=dict)
    """For each plan that is being stored: what it copies, and how often."""
    purchase: Purchase | None = None
    """Until the worker is ordered."""

    def loads(self) -> Iterator[tuple[Lane, int]]:
        yield from ((lane, count) for lane, (_, count) in self.promised.items())
        yield from ((lane, len(lane.entries)) for lane in self.waiting.lanes())

    def uuids(self) -> list[str]:
        return [uuid for lane in self.waiting.lanes() for _, uuid in lane.entries]


class Seats:
    def __init__(self) -> None:
        self.by_worker: dict[str, Seat] = {}

    def open(self, token: str) -> Seat:
        return self.by_worker.setdefault(token, Seat())

    def add(self, container: Container, options: Options) -> bool:
        """False if its plan is over, and it is now like any other container."""
        seat = None if container.attempts else self.by_worker.get(container.planned_on)
        if seat:
            line_up(seat.waiting, container, options)
        return seat is not None

    def discard(self, container: Container) -> None:
        if seat := self.by_worker.get(container.planned_on):
            seat.waiting.discard(container.uuid)

    def __contains__(self, container: Container) -> bool:
        seat = self.by_worker.get(container.planned_on)
        return seat is not None and container.uuid in seat.waiting

    def withhold_room(self, room: Room) -> Room:
        if seat := self.by_worker.get(room.worker):
            for lane, count in seat.loads():
                room.take(lane, count)
        return room

    def withhold_limits(self, market: Market) -> Market:
        """Seats count against their owners' limits, and purchases against the fleet's."""
        if not self.by_worker:
            return market
        seats = self.by_worker.values()
        for seat in seats:
            for lane, count in seat.loads():
                market.allowance.take(lane, count)
        for kind, count in Counter(s.purchase.kind for s in seats if s.purchase).items():
            market = market.after_buying(kind, count)
        return market


def line_up(backlog: Backlog, container: Container, options: Options) -> Lane:
    entry, spec = (container.sequence, container.uuid), container.spec
    backlog.add(entry, spec.priority, family_of(spec), options, now(), container.owner)
    return backlog.position(container.uuid)[0]
