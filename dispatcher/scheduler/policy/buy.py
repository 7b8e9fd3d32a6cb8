"""Decides what to buy for the containers that no ready worker has taken."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.fairness import Turns
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.protocol import Demand, Policy
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.runtimes import Family

STARVED_AFTER_S = 300.0
"""Once a limit has kept a container waiting this long, what comes free is saved up for it."""


@dataclass(slots=True)
class Prospect:
    """What a lane is waiting for."""

    covered: int = 0
    """This many, from its head, have room on instances that are on their way."""
    coming: list[tuple[int, str]] = field(default_factory=list)
    """How far `covered` had got with each such instance, and its type."""
    obstacle: str | None = None
    """What keeps us from buying for the rest. With none, the policy has them wait for a slot."""
    at_limit: bool = False
    awaits_turn: bool = False
    """The obstacle is only the pace at which the cloud takes orders."""
    held_back: bool = False
    """The obstacle is a limit of its owner's."""


@dataclass(slots=True)
class PurchasePlan:
    purchases: list[tuple[Room, str]] = field(default_factory=list)
    """Each with its reason."""
    crowded_out: Counter[InstanceType] = field(default_factory=Counter)
    """Instances that we would buy but for a limit that our other instances use up."""
    priced_out: float = 0.0
    """The price of the instances that we would buy but for `MaxPricePerHour`."""
    prospects: dict[Lane, Prospect] = field(default_factory=dict)

    def blocked(self) -> Iterator[Lane]:
        """The lanes of which some or all can be helped only by the end of our own work."""
        for lane, prospect in self.prospects.items():
            can_buy_none = prospect.at_limit or lane.types[0].owned
            if prospect.obstacle and can_buy_none and not prospect.held_back:
                yield lane


def plan(
    lanes: Iterable[Lane], coming: Iterable[Room], policy: Policy, market: Market
) -> PurchasePlan:
    """Book the instances that are on their way, then buy the best type that can be had.

    `coming` is in the order of purchase, so that this plan packs as the last one did.
    """
    planner = _Planner([room for room in coming if not room.full], policy, market)
    by_user: dict[str, list[Lane]] = {}
    for lane in lanes:
        by_user.setdefault(lane.owner, []).append(lane)
    bookings = {user: planner.provide_for_all(own, market) for user, own in by_user.items()}
    turns = Turns({user: own[0] for user, own in by_user.items()}, market.standing)
    while (user := turns.user) is not None:
        if booking := next(bookings[user], None):
            turns.took(*booking)
        else:
            turns.has_no_more()
    return planner.plan


_Booking = tuple[Lane, int]
"""So many of a lane got room on one instance. It may then be another user's turn."""


class _Planner:
    def __init__(self, rooms: list[Room], policy: Policy, market: Market) -> None:
        self.plan = PurchasePlan()
        self._rooms = rooms
        self._policy = policy
        self._market = market

    def provide_for_all(self, lanes: list[Lane], at_first: Market) -> Iterator[_Booking]:
        groups: dict[tuple[int, Family], list[Lane]] = {}
        for lane in lanes:
            groups.setdefault((lane.priority, lane.family), []).append(lane)
        for group in groups.values():
            demand = self._policy.demand(group, at_first)
            for lane in group:
                used = yield from self._provide_for(lane, demand)
                demand = demand._replace(slots=demand.slots - used)

    def _provide_for(self, lane: Lane, demand: Demand) -> Generator[_Booking, None, int]:
        """Returns how many of the demand's slots this lane has used."""
        prospect = self.plan.prospects[lane] = Prospect()
        lane.priced_out = False
        allowance = self._market.allowance
        allowed = allowance.left(lane)
        wanted = min(demand.slots, len(lane.entries), allowed)
        if allowed < len(lane.entries) and allowance.is_by_owner(lane):
            demand = demand._replace(slots=wanted)  # Or too large a type would be chosen.
        for room in self._rooms:
            if prospect.covered == wanted:
                break
            if room.fits(lane) and self._policy.shares(lane, room, self._market):
                yield _book(room, lane, prospect, wanted)
        while prospect.covered < wanted:
            rest = demand._replace(slots=demand.slots - prospect.covered)
            if not (choice := self._choose(lane, rest, prospect, wanted)):
                break
            kind, reason = choice
            slots = self._market.offers[kind.cloud].slots_per_instance
            room = Room("", kind, kind.size, slots, bought_for=lane.family)
            uuid = lane.entries[prospect.covered][1]
            self.plan.purchases.append((room, f"for container {uuid}: {reason}"))
            self._market = self._market.after_buying(kind)
            room.isolates = self._market.isolates
            self._rooms.append(room)
            yield _book(room, lane, prospect, wanted)
        allowance.take(lane, prospect.covered)
        if prospect.covered < len(lane.entries) and not allowance.left(lane):
            own = allowance.hold_back(lane)
            prospect.obstacle, prospect.held_back = own or allowance.obstacle(lane), bool(own)
        if prospect.covered:
            self._rooms = [room for room in self._rooms if not room.full]
        # A lane that cannot be bought for must leave the slots to the rest of its family.
        return wanted if prospect.awaits_turn else prospect.covered

    def _choose(
        self, lane: Lane, demand: Demand, prospect: Prospect, wanted: int
    ) -> tuple[InstanceType, str] | None:
        obstacles: dict[str, None] = {}
        crowded: InstanceType | None = None
        dear: list[InstanceType] = []
        for candidate, reason in self._candidates(lane, demand):
            offer = self._market.offers[candidate.cloud]
            if offer.closed:
                obstacles[offer.closed] = None
            elif refusal := self._market.refusal(candidate):
                obstacles[refusal.reason] = None
                crowded = crowded or (candidate if refusal.scope else None)
            elif not self._market.price_headroom.affords(candidate):
                dear.append(candidate)
            elif offer.headroom <= 0:
                obstacles[offer.limit] = None
                crowded = crowded or candidate
            elif offer.turns <= 0:
                # A turn comes soon, so it is no reason to pay for a dearer type.
                obstacles[f"{candidate.name} is to be created as soon as the cloud allows"] = None
                prospect.awaits_turn, crowded, dear = True, None, []
                break
            else:
                return candidate, reason
        price_headroom = self._market.price_headroom
        reasons = [price_headroom.refusal(dear), *obstacles] if dear else list(obstacles)
        prospect.obstacle = "; ".join(reasons[:3])
        if crowded:
            prospect.at_limit = True
            self.plan.crowded_out[crowded] += self._needed(lane, crowded, wanted - prospect.covered)
        elif within_reach := list(filter(price_headroom.could_afford, dear)):
            self._price_out(lane, min(within_reach, key=lambda kind: kind.price), prospect, wanted)
        return None

    def _price_out(self, lane: Lane, kind: InstanceType, prospect: Prospect, wanted: int) -> None:
        prospect.at_limit = lane.priced_out = True
        self.plan.priced_out += kind.price * self._needed(lane, kind, wanted - prospect.covered)
        if not prospect.covered and self._market.now - lane.waiting_since >= STARVED_AFTER_S:
            self._market = replace(
                self._market, price_headroom=self._market.price_headroom.set_aside()
            )

    def _needed(self, lane: Lane, kind: InstanceType, containers: int) -> int:
        slots = self._market.offers[kind.cloud].slots_per_instance
        return -(-containers // min(slots, lane.shape.copies_in(kind.size)))

    def _candidates(self, lane: Lane, demand: Demand) -> Iterable[tuple[InstanceType, str]]:
        offers = self._market.offers.values()
        is_open = any(not o.closed and min(o.headroom, o.turns) > 0 for o in offers)
        if is_open and any(map(self._market.price_headroom.affords, lane.types)):
            return self._policy.order_types(lane, demand, self._market)
        # Nothing can be bought, and a long backlog must not pay for weighing types in vain.
        return ((kind, "") for kind in dict.fromkeys((lane.types[0], *lane.worthwhile_types)))


def _book(room: Room, lane: Lane, prospect: Prospect, wanted: int) -> _Booking:
    count = room.take(lane, wanted - prospect.covered)
    prospect.covered += count
    prospect.coming.append((prospect.covered, room.instance_type.name))
    room.booked.append(lane)
    return lane, count
