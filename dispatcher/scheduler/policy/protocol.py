"""The choices that placing and buying leave to a policy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.fit import Shape
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.runtimes import Family


class Demand(NamedTuple):
    slots: int
    """How many of a family's waiting containers to have new room for. The rest follow them."""
    turns: float = 1.0
    """How many containers each new slot is expected to run."""


class Policy(Protocol):
    def order_rooms(self, lane: Lane, rooms: Iterable[Room], market: Market) -> list[Room]:
        """Ready rooms that hold the lane, best first."""

    def accept(self, lane: Lane, room: Room, market: Market) -> str | None:
        """Why the lane's head should go there, or None if a new instance is better."""

    def demand(self, lanes: Sequence[Lane], market: Market) -> Demand:
        """For the lanes of one family and priority."""

    def shares(self, lane: Lane, room: Room, market: Market) -> bool:
        """Whether the lane should count on this room, which is on its way."""

    def order_types(
        self, lane: Lane, demand: Demand, market: Market
    ) -> Iterable[tuple[InstanceType, str]]:
        """Every type of the lane, best first, each with the reason to buy it."""

    def patience_s(self, lane: Lane, market: Market) -> float:
        """The scale of time on which a choice to wait can go out of date."""

    def avoids_spot(
        self, family: Family, shape: Shape, spot: InstanceType, on_demand: InstanceType, now: float
    ) -> bool:
        """Whether preemptions would lose more than the lower price saves."""
