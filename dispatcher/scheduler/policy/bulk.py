"""How many copies of one shape the clouds would sell room for, and on which instances."""

import math
import sys
from collections.abc import Mapping
from typing import NamedTuple

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.market import SLACK, Market

ENDLESS = sys.maxsize // 2
"""A count of instances that no limit bounds."""


class Lot(NamedTuple):
    kind: InstanceType
    instances: int
    each: int
    """Copies on one instance."""

    @property
    def copies(self) -> int:
        return self.instances * self.each

    @property
    def price(self) -> float:
        return self.instances * self.kind.price

    def cut_to(self, copies: int) -> "Lot":
        return self._replace(instances=min(self.instances, -(-copies // self.each)))


def most(per_type: Mapping[InstanceType, int], market: Market) -> list[Lot]:
    """The type that gives the most copies within the limits, then the same with what is left."""
    lots: list[Lot] = []
    while choices := _on_sale(per_type, market, lots):
        if endless := [lot for lot in choices if lot.instances == ENDLESS]:
            return [min(endless, key=lambda lot: lot.kind.price / lot.each)]
        lots.append(min(choices, key=lambda lot: (-lot.copies, lot.price)))
    return lots


def cheapest(copies: int, per_type: Mapping[InstanceType, int], market: Market) -> list[Lot]:
    """Room for so many, of one type if that can be had. It falls short only if `most` does."""
    alike = [lot.cut_to(copies) for lot in _on_sale(per_type, market, []) if lot.copies >= copies]
    if alike:
        return [min(alike, key=lambda lot: (round(lot.price, 9), lot.instances))]
    lots: list[Lot] = []
    for lot in most(per_type, market):
        if copies > 0:
            lots.append(lot.cut_to(copies))
            copies -= lots[-1].copies
    return lots


def limits(per_type: Mapping[InstanceType, int], market: Market) -> str:
    """What would stop us after `most`."""
    for lot in most(per_type, market):
        market = market.after_buying(lot.kind, lot.instances)
    by_cloud = {kind.cloud: kind for kind in sorted(per_type, key=lambda kind: -kind.price)}
    return "; ".join(dict.fromkeys(filter(None, map(market.why_not, by_cloud.values()))))


def _on_sale(per_type: Mapping[InstanceType, int], market: Market, taken: list[Lot]) -> list[Lot]:
    for lot in taken:
        market = market.after_buying(lot.kind, lot.instances)
    lots = []
    for kind in filter(market.sells, per_type):
        affordable = (
            (max(market.price_headroom.left, 0) + SLACK) / kind.price if kind.price else math.inf
        )
        count = min(market.offers[kind.cloud].headroom, affordable, ENDLESS)
        lots.append(Lot(kind, max(1, math.floor(count)), per_type[kind]))
    return lots
