"""How many copies of a container would fit, and where a strategy puts them. Nothing changes."""

import sys
from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dispatcher.model.errors import Conflict
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.plan import Ask
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy import bulk
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.strategies import DoesNotFit, Host, share_out, takes
from dispatcher.worker.worker import Worker


class Allotment(NamedTuple):
    kind: InstanceType
    worker: Worker | None
    """None for one to buy."""
    copies: int


@dataclass(frozen=True, slots=True)
class Capacity:
    lane: Lane
    hosts: dict[Worker, Host]
    """The workers of a type that suits it, ready or on their way."""
    per_type: dict[InstanceType, int]
    """Copies on a new instance of each type that it may buy."""
    market: Market
    closed: str
    """Why `per_type` lacks some types."""

    @property
    def allowed(self) -> int | None:
        """By its owner's limits, if there are any."""
        left = self.market.allowance.left(self.lane)
        return left if left < bulk.ENDLESS else None

    @property
    def buying_limit(self) -> str:
        return self.closed or bulk.limits(self.per_type, self.market)

    def plan(self, ask: Ask) -> list[Allotment]:
        """The whole plan, or a Conflict. It buys only for what the workers cannot take."""
        hosts, need = list(self.hosts.values()), self.lane.shape.need
        allowed = sys.maxsize if self.allowed is None else self.allowed
        new: dict[str, InstanceType] = {}
        if not ask.strategy.per_worker:
            per_type = {kind: takes(ask, copies) for kind, copies in self.per_type.items()}
            at_hand = sum(takes(ask, host.capacity, host.present) for host in hosts)
            short = ask.copies - at_hand
            lots = bulk.cheapest(short, per_type, self.market) if short > 0 else []
            room = at_hand + sum(lot.copies for lot in lots)
            if allowed < min(room, ask.copies):
                raise DoesNotFit(ask, allowed, self._owners_limit())
            if room < ask.copies:
                raise DoesNotFit(ask, room, self.buying_limit)
            kinds = (lot.kind for lot in lots for _ in range(lot.instances))
            new = {f"new {number}": kind for number, kind in enumerate(kinds)}
            hosts += [Host(n, self.per_type[k], 0, Resources(), k.size) for n, k in new.items()]
        added = share_out(ask, hosts, need)
        if added.total() > allowed:
            raise DoesNotFit(ask, self._most_allowed(ask, allowed), self._owners_limit())
        allotments = [
            Allotment(w.instance_type, w, added[host.name]) for w, host in self.hosts.items()
        ]
        allotments += [Allotment(kind, None, added[name]) for name, kind in new.items()]
        return [allotment for allotment in allotments if allotment.copies]

    def _most_allowed(self, ask: Ask, allowed: int) -> int:
        """The highest number for each worker that adds no more than so many in all."""

        def is_too_many(copies: int) -> bool:
            try:
                less = Ask(ask.strategy, copies, ask.node_limit)
                added = share_out(less, list(self.hosts.values()), self.lane.shape.need)
            except Conflict:  # Already filled.
                return False
            return added.total() > allowed

        return bisect_left(range(1, ask.copies), True, key=is_too_many)

    def _owners_limit(self) -> str:
        if self.allowed:
            return f"{self.lane.owner}'s own limits allow {self.allowed} more"
        return self.market.allowance.hold_back(self.lane) or ""


def capacity_of(
    lane: Lane,
    rooms: Mapping[Worker, Room],
    present: Mapping[Worker, int],
    market: Market,
    spoken_for: Collection[str],
) -> Capacity:
    """`spoken_for` has the clouds in which waiting containers need all that can be bought."""
    hosts = {}
    for worker, room in rooms.items():
        size, copies = room.instance_type.size, room.copies(lane) if room.fits(lane) else 0
        hosts[worker] = Host(room.worker, copies, present[worker], size.minus(room.free), size)
    on_sale = [kind for kind in lane.types if not kind.owned]
    per_type = {
        kind: min(market.offers[kind.cloud].slots_per_instance, lane.shape.copies_in(kind.size))
        for kind in on_sale
        if kind.cloud not in spoken_for
    }
    closed = ""
    if not on_sale:
        closed = "only our own machines suit it"
    elif len(per_type) < len(on_sale):
        limit = bulk.limits(dict.fromkeys(on_sale, 1), market)
        closed = f"waiting containers need all that can be bought: {limit}"
    return Capacity(lane, hosts, per_type, market, closed)
