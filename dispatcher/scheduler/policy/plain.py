"""The plain policy: any room will do, and the cheapest type that holds one container."""

from collections.abc import Iterable, Sequence

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.fit import Shape
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.protocol import Demand
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.runtimes import Family


def fullest_first(room: Room) -> tuple[bool, int, float, str]:
    """Owned machines; then busy workers, so that the others can empty and be given back."""
    return not room.instance_type.owned, -room.containers, room.instance_type.price, room.worker


class Plain:
    def order_rooms(self, lane: Lane, rooms: Iterable[Room], market: Market) -> list[Room]:
        return sorted(rooms, key=fullest_first)

    def accept(self, lane: Lane, room: Room, market: Market) -> str | None:
        return "it was the busiest instance with room"

    def demand(self, lanes: Sequence[Lane], market: Market) -> Demand:
        return Demand(sum(len(lane.entries) for lane in lanes))

    def shares(self, lane: Lane, room: Room, market: Market) -> bool:
        return True

    def order_types(
        self, lane: Lane, demand: Demand, market: Market
    ) -> Iterable[tuple[InstanceType, str]]:
        return ((kind, "the cheapest type to be had that holds it") for kind in lane.types)

    def patience_s(self, lane: Lane, market: Market) -> float:
        return market.offers[lane.types[-1].cloud].boot_s

    def avoids_spot(
        self, family: Family, shape: Shape, spot: InstanceType, on_demand: InstanceType, now: float
    ) -> bool:
        return False
