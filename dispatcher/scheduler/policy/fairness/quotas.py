"""What keeps one user's work from starting: MaxVCPUs, MaxGPUs, or a hold with its own reason."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from dispatcher.model.resources import CENTI, Resources
from dispatcher.scheduler.policy.fairness.shares import Shares


@dataclass(slots=True)
class _Limit:
    key: str
    resource: int
    """Its index in Resources."""
    unit: int
    most: int
    taken: int
    awaited: bool = False
    """What is left is kept for a container that needs more than that."""

    def copies(self, need: Resources) -> int:
        if not need[self.resource]:
            return sys.maxsize
        return 0 if self.awaited else max(0, self.most - self.taken) // need[self.resource]

    def refusal(self, user: str, need: Resources) -> str:
        limit = f"{user}'s {self.key} ({self.most / self.unit:.10g})"
        if need[self.resource] > self.most:
            return f"{limit} must be raised: it needs {need[self.resource] / self.unit:.10g}"
        if self.taken + need[self.resource] <= self.most:
            return f"what is left of {limit} is kept for a larger container ahead of it"
        return f"{limit} is reached"


class Quota:
    """A pass uses it up."""

    def __init__(self, user: str, shares: Shares, holds: Mapping[str, str]) -> None:
        self._user, self._hold = user, holds.get(user)
        self._limits: list[_Limit] = []
        if settings := shares.users.get(user):
            used = shares.in_use(user)
            if settings.max_vcpus is not None:
                most = round(settings.max_vcpus * CENTI)
                self._limits.append(_Limit("MaxVCPUs", 0, CENTI, most, used.centi_cpus))
            if settings.max_gpus is not None:
                self._limits.append(_Limit("MaxGPUs", 3, 1, settings.max_gpus, used.gpus))

    def left(self, need: Resources) -> int:
        if self._hold:
            return 0
        return min((limit.copies(need) for limit in self._limits), default=sys.maxsize)

    def take(self, need: Resources, count: int) -> None:
        for limit in self._limits:
            limit.taken += need[limit.resource] * count

    def wait_for(self, need: Resources) -> None:
        """Or a stream of smaller containers would keep the user at the limit for ever."""
        if all(need[limit.resource] <= limit.most for limit in self._limits):
            for limit in self._limits:
                limit.awaited |= not limit.copies(need)

    def refusal(self, need: Resources) -> str | None:
        reached = [limit for limit in self._limits if not limit.copies(need)]
        reached.sort(key=lambda limit: need[limit.resource] <= limit.most)
        return self._hold or (reached[0].refusal(self._user, need) if reached else None)
