"""The types that each container may use, given the config and what we have learnt since."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from dispatcher.config.schema import Config
from dispatcher.model.container import Container, Outcome
from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.offers.fit import (
    Options,
    Shape,
    eligible_types,
    explain_misfit,
    options_for,
    shape_of,
)
from dispatcher.scheduler.policy.plain import PRICE_FACTOR


class Menu:
    """Fixed once made: news makes a new one."""

    def __init__(self, config: Config, types: Sequence[InstanceType], dry: frozenset[str]) -> None:
        self.types = types
        self.dry = dry
        """Preemptible types that have had no capacity for `Spot.MaxWait`."""
        self._containers = config.containers
        self._spot = config.dispatch.spot
        self.eligible: Callable[[Shape], tuple[InstanceType, ...]] = lru_cache(4096)(self._eligible)
        self.options: Callable[[Shape], Options] = lru_cache(4096)(
            lambda shape: options_for(shape, self.eligible(shape))
        )
        self._price_factor = config.containers.maximum_price_factor
        if self._price_factor is None and config.dispatch.policy == "plain":
            self._price_factor = PRICE_FACTOR

    def shape(self, container: Container) -> Shape:
        shape = shape_of(container.spec, self._containers.reserve_extra_ram_bytes)
        if shape.preemptible and self._spot.on_demand_fallback:
            outcomes = [a.result.outcome for a in container.attempts if a.result]
            if outcomes.count(Outcome.PREEMPTED) >= self._spot.max_preemptions:
                on_demand = shape._replace(preemptible=False)
                return on_demand if self.eligible(on_demand) else shape
        return shape

    def on_demand_instead(self, options: Options) -> Options | None:
        if options.worthwhile[0].preemptible and self._spot.on_demand_fallback:
            instead = self.options(options.shape._replace(preemptible=False))
            return instead if instead.types else None
        return None

    def explain_misfit(self, shape: Shape) -> str:
        if self._spot.on_demand_fallback and not any(t.preemptible for t in self.types):
            shape = shape._replace(preemptible=False)
        return explain_misfit(shape, self.types)

    def _eligible(self, shape: Shape) -> tuple[InstanceType, ...]:
        types = eligible_types(shape, self.types, self._price_factor)
        may_fall_back = shape.preemptible and self._spot.on_demand_fallback
        if may_fall_back and all(t.owned or t.name in self.dry for t in types):
            on_demand = self.eligible(shape._replace(preemptible=False))
            return (*types, *(t for t in on_demand if not t.owned))
        return types
