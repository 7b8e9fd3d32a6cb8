"""How many more containers may start, whatever room there is."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.fairness.quotas import Quota


@dataclass(slots=True)
class Allowance:
    containers: int = sys.maxsize
    supervisors: int = sys.maxsize
    quota_of: Callable[[str], Quota | None] = lambda user: None
    _quotas: dict[str, Quota | None] = field(default_factory=dict)

    @property
    def used_up(self) -> bool:
        return min(self.containers, self.supervisors) <= 0

    def left(self, lane: Lane) -> int:
        left = min(self.containers, self.supervisors) if lane.shape.supervisor else self.containers
        quota = self._quota(lane)
        return max(0, min(left, quota.left(lane.shape.need)) if quota else left)

    def take(self, lane: Lane, count: int) -> None:
        self.containers -= count
        self.supervisors -= count * lane.shape.supervisor
        if quota := self._quota(lane):
            quota.take(lane.shape.need, count)

    def is_by_owner(self, lane: Lane) -> bool:
        return self._quota(lane) is not None

    def hold_back(self, lane: Lane) -> str | None:
        """For a lane that has none `left`. Returns the reason, if it lies with its owner."""
        if not (quota := self._quota(lane)):
            return None
        reason = quota.refusal(lane.shape.need)
        quota.wait_for(lane.shape.need)
        return reason

    def obstacle(self, lane: Lane) -> str:
        if lane.shape.supervisor and self.supervisors <= 0:
            return "the limit on workflow supervisors (SupervisorFraction) is reached"
        return "the queue's server was overloaded, so fewer containers run at once"

    def _quota(self, lane: Lane) -> Quota | None:
        if lane.owner not in self._quotas:
            self._quotas[lane.owner] = self.quota_of(lane.owner)
        return self._quotas[lane.owner]
