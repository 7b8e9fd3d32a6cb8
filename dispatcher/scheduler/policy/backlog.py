"""The containers that could start now, in each user's order: by priority, then by submission."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from dispatcher.model.container import ADMIN
from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.fit import Options, Shape
from dispatcher.scheduler.policy.runtimes import Family

Entry = tuple[int, str]
"""A container's sequence number and uuid."""
Rank = tuple[float, int]
"""The lowest goes first."""


@dataclass(eq=False, slots=True)
class Lane:
    """One user's containers of one shape, family and priority. If its head cannot run, none can.

    So a pass costs one step for each lane, however many containers wait in it.
    """

    owner: str
    priority: int
    shape: Shape
    family: Family
    types: tuple[InstanceType, ...]
    type_names: frozenset[str]
    worthwhile_types: tuple[InstanceType, ...]
    backlog: "Backlog"
    entries: "SortedList[Entry]" = field(default_factory=SortedList)
    rank: Rank = (0, 0)
    """Its head's, among its owner's lanes."""
    overtaken: bool = False
    """Its head has had its turn, and the room went to another."""
    priced_out: bool = False
    """At the last plan, `MaxPricePerHour` kept an instance from being bought for it."""

    @property
    def family_size(self) -> int:
        """How many of its family wait, in all lanes."""
        return self.backlog.family_sizes[self.family]

    @property
    def waiting_since(self) -> float:
        return self.backlog.waiting_since(self.entries[0][1])

    def could_replace(self, kind: InstanceType) -> bool:
        """Whether an instance of that type uses up a limit at which this lane waits."""
        if self.priced_out:
            return kind.price > 0 and not kind.owned
        return any(own.cloud == kind.cloud and not own.owned for own in self.types)

    def keeps_out(self, other: "Lane") -> bool:
        """Of a room that is held for this lane."""
        return bool(self.entries) and (self.owner != other.owner or self.rank < other.rank)


class Backlog:
    def __init__(self) -> None:
        self.family_sizes: Counter[Family] = Counter()
        self._lanes: dict[tuple[str, int, Shape, Family], Lane] = {}
        # Sequence numbers are unique, so lanes themselves are never ordered.
        self._orders: dict[str, SortedList[tuple[Rank, Lane]]] = {}
        self._places: dict[str, tuple[Lane, Entry, float, float]] = {}

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, uuid: str) -> bool:
        return uuid in self._places

    @property
    def owners(self) -> Collection[str]:
        return self._orders.keys()

    def lanes(self) -> Iterator[Lane]:
        return (lane for order in self._orders.values() for _, lane in order)

    def first_lanes(self) -> dict[str, Lane]:
        return {owner: order[0][1] for owner, order in self._orders.items()}

    def lane_at(self, owner: str, index: int) -> Lane | None:
        order = self._orders.get(owner)
        return order[index][1] if order is not None and index < len(order) else None

    def position(self, uuid: str) -> tuple[Lane, int]:
        """Its lane, and how many are ahead of it there."""
        lane, entry, _, _ = self._places[uuid]
        return lane, lane.entries.bisect_left(entry)

    def waiting_since(self, uuid: str) -> float:
        return self._places[uuid][2]

    def add(
        self,
        entry: Entry,
        priority: int,
        family: Family,
        options: Options,
        now: float,
        owner: str = ADMIN,
        aging_offset: float = 0.0,
    ) -> bool:
        """Returns whether this opened a new lane.

        `aging_offset` is taken off its priority. All containers age at the same rate, so an offset
        that grows with the time of submission orders them as their waits would, and never changes.
        """
        self.discard(entry[1])
        key = owner, priority, options.shape, family
        lane = self._lanes.get(key)
        opened = lane is None
        if lane is None:
            _, types, names, worthwhile = options
            lane = self._lanes[key] = Lane(*key, types, names, worthwhile, self)
            if owner not in self._orders:
                self._orders[owner] = SortedList()
        self.family_sizes[family] += 1
        leads = opened or entry < lane.entries[0]
        if leads and not opened:
            self._orders[owner].remove((lane.rank, lane))
        lane.entries.add(entry)
        self._places[entry[1]] = lane, entry, now, aging_offset
        if leads:
            self._rank(lane)
        return opened

    def discard(self, uuid: str) -> None:
        if uuid not in self._places:
            return
        lane, entry, _, _ = self._places.pop(uuid)
        self.family_sizes[lane.family] -= 1
        if not self.family_sizes[lane.family]:
            del self.family_sizes[lane.family]
        led = entry == lane.entries[0]
        if led:
            self._orders[lane.owner].remove((lane.rank, lane))
            lane.overtaken = False
        lane.entries.remove(entry)
        if not lane.entries:
            del self._lanes[lane.owner, lane.priority, lane.shape, lane.family]
            if not self._orders[lane.owner]:
                del self._orders[lane.owner]
        elif led:
            self._rank(lane)

    def _rank(self, lane: Lane) -> None:
        sequence, uuid = lane.entries[0]
        lane.rank = self._places[uuid][3] - lane.priority, sequence
        self._orders[lane.owner].add((lane.rank, lane))
