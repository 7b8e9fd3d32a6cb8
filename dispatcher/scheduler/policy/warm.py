"""Where a warm pool's room should be, and what to buy for it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dispatcher.model.instance_type import InstanceType
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.plain import Plain
from dispatcher.scheduler.policy.room import Room

PRICE_RATIO_MAX = 1.5
"""Times the least price of a slot. Otherwise one slot would keep a huge VM for ever."""


@dataclass(slots=True, eq=False)
class WarmHost:
    """One worker, as the pools share it out."""

    worker: str
    kind: InstanceType
    booted: bool
    free: Resources
    free_slots: int
    size: Resources
    slots: int
    """These two count the room of running containers as well."""
    booked: bool = False
    """Containers have waited for its boot, so no pool may add to its claim."""
    shared: bool = False
    """Another pool keeps it anyway."""


@dataclass(slots=True)
class Slots:
    """One pool's slots, by worker."""

    free: dict[str, int] = field(default_factory=dict)
    booting: dict[str, int] = field(default_factory=dict)
    occupied: dict[str, int] = field(default_factory=dict)
    """Containers run there, and the room comes to the pool as they end."""
    preferred: dict[str, int] = field(default_factory=dict)
    """Where it would be if it used no dear worker. What this lacks is to be bought."""

    def on(self, worker: str) -> int:
        return sum(part.get(worker, 0) for part in (self.free, self.booting, self.occupied))


@dataclass(frozen=True, slots=True)
class WarmTarget:
    """What a pool is to keep: `warm` slots of this size, on these types."""

    need: Resources
    warm: int
    types: Sequence[InstanceType]

    def slots_in(self, kind: InstanceType, market: Market) -> int:
        slots = market.offers[kind.cloud].slots_per_instance
        return max(1, min(self.need.copies_in(kind.size), slots, self.warm))

    def economical(self, market: Market) -> list[InstanceType]:
        prices = {t: t.price / self.slots_in(t, market) for t in self.types if not t.owned}
        on_sale = (
            price
            for t, price in prices.items()
            if market.price_headroom.could_afford(t)
            and not (market.offers[t.cloud].closed or market.refusal(t))
        )
        ceiling = PRICE_RATIO_MAX * min(on_sale, default=math.inf)
        return [t for t in self.types if t.owned or prices[t] <= ceiling]

    def best_buy(self, slots: int, kinds: Iterable[InstanceType], market: Market) -> InstanceType:
        """The least price for all that is missing, within the limit on instances."""

        def rank(kind: InstanceType) -> tuple[int, float, int]:
            each = self.slots_in(kind, market)
            count = -(-slots // each)
            short = max(0, slots - each * market.offers[kind.cloud].headroom)
            return short, round(count * kind.price, 9), count

        return min(kinds, key=rank)


def allocate(
    want: WarmTarget,
    count: int,
    hosts: Iterable[WarmHost],
    before: Slots,
    has_image: Callable[[str], bool],
    market: Market,
) -> Slots:
    """Take `count` slots out of the hosts: ready soonest, and then on the fewest workers."""
    need, names = want.need, {kind.name for kind in want.types}
    economical = {kind.name for kind in want.economical(market)}
    usable = [host for host in hosts if host.kind.name in names]

    def vacant(host: WarmHost) -> int:
        most = before.on(host.worker) if host.booked else count
        return min(need.copies_in(host.free), need.copies_in(host.size), host.free_slots, most)

    def is_preferred(host: WarmHost) -> bool:
        return host.kind.name in economical or host.shared

    def rank(host: WarmHost) -> tuple[float, ...]:
        soonest = not host.booted, not has_image(host.worker)
        cheapest = not is_preferred(host), not host.kind.owned, -vacancies[host], host.kind.price
        return *soonest, *cheapest, not before.on(host.worker)

    vacancies = {host: slots for host in usable if (slots := vacant(host)) > 0}
    ranked = {host: vacancies[host] for host in sorted(vacancies, key=rank)}
    preferred = _first(count, {host: slots for host, slots in ranked.items() if is_preferred(host)})
    found = Slots(preferred={host.worker: slots for host, slots in preferred.items()})
    for host, slots in _first(count, ranked).items():
        (found.free if host.booted else found.booting)[host.worker] = slots
        _take(host, need, slots)
        count -= slots
    if count:
        busy = [host for host in usable if host.booted and not host.booked]
        busy.sort(key=lambda host: (not before.on(host.worker), -host.free.centi_cpus))
        later = {host: min(need.copies_in(host.size), host.slots) for host in busy}
        for host, slots in _first(count, later).items():
            found.occupied[host.worker] = slots
            _take(host, need, slots)
    return found


def _first(count: int, offered: Mapping[WarmHost, int]) -> dict[WarmHost, int]:
    taken = {}
    for host, slots in offered.items():
        if count and slots > 0:
            taken[host] = min(slots, count)
            count -= taken[host]
    return taken


def _take(host: WarmHost, need: Resources, slots: int) -> None:
    host.free, host.size = host.free.minus(need, slots), host.size.minus(need, slots)
    host.free_slots -= slots
    host.slots -= slots
    host.shared = True


class OwnSlots(Plain):
    """Places one environment's containers, and no others, in that environment's room."""

    def __init__(self, environment: str, lanes: Collection[Lane]) -> None:
        self._environment = environment
        self._lanes = lanes

    def order_rooms(self, lane: Lane, rooms: Iterable[Room], market: Market) -> list[Room]:
        return list(rooms) if lane in self._lanes else []

    def accept(self, lane: Lane, room: Room, market: Market) -> str | None:
        return f"it was kept warm for the environment {self._environment}"
