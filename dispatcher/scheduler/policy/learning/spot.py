"""What a spot type really costs, once preemptions are counted."""

import math
from collections import Counter, defaultdict

from dispatcher.model.instance_type import InstanceType

USUAL_LIFE_S = 20 * 3600
"""Before we know better, a spot instance is taken back after this long, on average."""
CROWDING = 0.15
"""The surcharge on a type that all our spot instances have: they would all go together."""


class SpotRisk:
    def __init__(self) -> None:
        self._lived_s: defaultdict[str, float] = defaultdict(float)
        self._taken: Counter[str] = Counter()
        self.held: Counter[str] = Counter()
        """Our spot instances, by type."""

    def ended(self, kind: InstanceType, life_s: float, taken: bool) -> None:
        self._lived_s[kind.name] += life_s
        self._taken[kind.name] += taken

    def price(self, kind: InstanceType, runtime_s: float) -> float:
        """For each hour of finished work, when a preemption makes a container start over."""
        if not kind.preemptible:
            return kind.price
        life_s = (USUAL_LIFE_S + self._lived_s[kind.name]) / (1 + self._taken[kind.name])
        exposure = min(max(runtime_s / life_s, 1e-9), 50)
        share = self.held[kind.name] / (self.held.total() + 1)
        return kind.price * math.expm1(exposure) / exposure * (1 + CROWDING * share)
