"""How many more containers may start, whatever room there is."""

import sys
from dataclasses import dataclass

from dispatcher.scheduler.policy.backlog import Lane


@dataclass(slots=True)
class Allowance:
    containers: int = sys.maxsize
    supervisors: int = sys.maxsize

    @property
    def used_up(self) -> bool:
        return min(self.containers, self.supervisors) <= 0

    def left(self, lane: Lane) -> int:
        left = min(self.containers, self.supervisors) if lane.shape.supervisor else self.containers
        return max(0, left)

    def take(self, lane: Lane, count: int) -> None:
        self.containers -= count
        self.supervisors -= count * lane.shape.supervisor

    def obstacle(self, lane: Lane) -> str:
        if lane.shape.supervisor and self.supervisors <= 0:
            return "the limit on workflow supervisors (SupervisorFraction) is reached"
        return "the queue's server was overloaded, so fewer containers run at once"
