"""What the clouds would sell at one moment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.allowance import Allowance
from dispatcher.scheduler.policy.fairness.shares import Standing
from dispatcher.scheduler.policy.offers.purse import NO_CAP, Purse
from dispatcher.worker.buyer import Offer
from dispatcher.worker.supply import Block


@dataclass(frozen=True, slots=True)
class Market:
    now: float
    offers: Mapping[str, Offer]
    """By cloud."""
    refusal: Callable[[InstanceType], Block | None]
    """Why a type cannot be had just now."""
    allowance: Allowance = field(default_factory=Allowance)
    """A pass uses it up."""
    purse: Purse = NO_CAP
    standing: Callable[[str], Standing] = lambda user: Standing()
    isolates: bool = False

    def sells(self, kind: InstanceType) -> bool:
        return self.why_not(kind) is None

    def why_not(self, kind: InstanceType) -> str | None:
        offer = self.offers[kind.cloud]
        if offer.closed or offer.headroom <= 0:
            return offer.closed or offer.limit
        if not self.purse.affords(kind):
            return self.purse.refusal([kind])
        refusal = self.refusal(kind)
        return refusal.reason if refusal else None

    def after_buying(self, kind: InstanceType, count: int = 1) -> "Market":
        offer = self.offers[kind.cloud]
        rest = replace(offer, headroom=offer.headroom - count, turns=offer.turns - count)
        offers = {**self.offers, kind.cloud: rest}
        return replace(self, offers=offers, purse=self.purse.after_buying(kind, count))
