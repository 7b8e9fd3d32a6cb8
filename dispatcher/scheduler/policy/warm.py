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

DEAREST_HOME = 1.5
"""Times the least price of a slot. Otherwise one slot would keep a huge VM for ever."""


@dataclass(slots=True, eq=False)
class Site:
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
    homes: dict[str, int] = field(default_factory=dict)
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
        ceiling = DEAREST_HOME * min(on_sale, default=math.inf)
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
    sites: Iterable[Site],
    before: Slots,
    has_image: Callable[[str], bool],
    market: Market,
) -> Slots:
    """Take `count` slots out of the sites: ready soonest, and then on the fewest workers."""
    need, names = want.need, {kind.name for kind in want.types}
    economical = {kind.name for kind in want.economical(market)}
    usable = [site for site in sites if site.kind.name in names]

    def vacant(site: Site) -> int:
        most = before.on(site.worker) if site.booked else count
        return min(need.copies_in(site.free), need.copies_in(site.size), site.free_slots, most)

    def is_home(site: Site) -> bool:
        return site.kind.name in economical or site.shared

    def rank(site: Site) -> tuple[float, ...]:
        soonest = not site.booted, not has_image(site.worker)
        cheapest = not is_home(site), not site.kind.owned, -vacancies[site], site.kind.price
        return *soonest, *cheapest, not before.on(site.worker)

    vacancies = {site: slots for site in usable if (slots := vacant(site)) > 0}
    ranked = {site: vacancies[site] for site in sorted(vacancies, key=rank)}
    homes = _first(count, {site: slots for site, slots in ranked.items() if is_home(site)})
    found = Slots(homes={site.worker: slots for site, slots in homes.items()})
    for site, slots in _first(count, ranked).items():
        (found.free if site.booted else found.booting)[site.worker] = slots
        _take(site, need, slots)
        count -= slots
    if count:
        busy = [site for site in usable if site.booted and not site.booked]
        busy.sort(key=lambda site: (not before.on(site.worker), -site.free.centi_cpus))
        later = {site: min(need.copies_in(site.size), site.slots) for site in busy}
        for site, slots in _first(count, later).items():
            found.occupied[site.worker] = slots
            _take(site, need, slots)
    return found


def _first(count: int, offered: Mapping[Site, int]) -> dict[Site, int]:
    taken = {}
    for site, slots in offered.items():
        if count and slots > 0:
            taken[site] = min(slots, count)
            count -= taken[site]
    return taken


def _take(site: Site, need: Resources, slots: int) -> None:
    site.free, site.size = site.free.minus(need, slots), site.size.minus(need, slots)
    site.free_slots -= slots
    site.slots -= slots
    site.shared = True


class OwnSlots(Plain):
    """Places one environment's containers, and no others, in that environment's room."""

    def __init__(self, environment: str, lanes: Collection[Lane]) -> None:
        self._environment = environment
        self._lanes = lanes

    def order_rooms(self, lane: Lane, rooms: Iterable[Room], market: Market) -> list[Room]:
        return list(rooms) if lane in self._lanes else []

    def accept(self, lane: Lane, room: Room, market: Market) -> str | None:
        return f"it was kept warm for the environment {self._environment}"
