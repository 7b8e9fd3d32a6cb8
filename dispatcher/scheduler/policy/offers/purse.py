"""`MaxPricePerHour`: what the fleet may still add to its price."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from dispatcher.model.instance_type import InstanceType
from dispatcher.model.units import format_price

SLACK = 1e-10
"""Three instances at 0.1 fit under 0.3."""
SAVES_UP_AFTER_S = 300.0
"""A container that the cap has kept waiting so long lets none behind it spend what comes free."""


@dataclass(frozen=True, slots=True)
class Purse:
    cap: float = math.inf
    left: float = math.inf

    @staticmethod
    def of(fleet_price: Callable[[], float], cap: float) -> "Purse":
        """With no cap, which is 0, nothing is added up."""
        return Purse(cap, cap - fleet_price()) if cap else NO_CAP

    def affords(self, kind: InstanceType) -> bool:
        return kind.price <= max(self.left, 0) + SLACK or kind.owned

    def could_afford(self, kind: InstanceType) -> bool:
        """If there were no other instance."""
        return kind.price <= self.cap + SLACK

    def after_buying(self, kind: InstanceType, count: int = 1) -> "Purse":
        return replace(self, left=self.left - kind.price * count)

    def set_aside(self) -> "Purse":
        return replace(self, left=0.0)

    def refusal(self, kinds: Iterable[InstanceType]) -> str:
        """Why none of these can be bought."""
        cheapest = min(kinds, key=lambda kind: kind.price)
        limit = f"MaxPricePerHour ({format_price(self.cap)})"
        cost = f"{cheapest.name} costs {format_price(cheapest.price)}"
        if self.could_afford(cheapest):
            left = format_price(round(max(self.left, 0), 9))
            return f"{limit} is reached: {cost}, and {left} is left"
        return f"{limit} must be raised: {cost}, and nothing cheaper can be had that fits"


NO_CAP = Purse()
