"""What is left on one worker, be it ready or on its way."""

from dataclasses import dataclass, field

from dispatcher.model import cores
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.runtimes import Family


@dataclass(slots=True, eq=False)
class Room:
    worker: str
    instance_type: InstanceType
    free: Resources
    free_slots: int
    containers: int = 0
    bought_for: Family | None = None
    booked: list[Lane] = field(default_factory=list)
    """The lanes that a plan put here while it booted."""
    held_for: Lane | None = None
    """Nothing that is behind this lane in the queue, or another user's, may come here."""
    user: str | None = None
    """Whose work alone it takes."""
    isolates: bool = False
    """Its first container gives it a `user`."""
    bound: cores.Cores = ()

    @property
    def full(self) -> bool:
        return self.free_slots <= 0 or self.free.centi_cpus <= 0

    def fits(self, lane: Lane) -> bool:
        return (
            self.free_slots > 0
            and lane.shape.need.fits_in(self.free)
            and self.instance_type.name in lane.type_names
            and not (lane.shape.cpu_bind and not self.copies(lane))
            and not (lane.shape.gpu and self.free.gpus < self.instance_type.size.gpus)
            and (self.user is None or self.user == lane.owner)
            and not (self.held_for and self.held_for.keeps_out(lane))
        )

    def copies(self, lane: Lane) -> int:
        cpus = self.instance_type.vcpus
        return min(self.free_slots, lane.shape.copies_in(self.free, cpus, self.bound))

    def take(self, lane: Lane, at_most: int) -> int:
        count = min(at_most, self.copies(lane))
        self.free = self.free.minus(lane.shape.need, count)
        self.bind_cores(lane, count)
        self.free_slots -= count
        self.containers += count
        if self.isolates:
            self.user = lane.owner
        return count

    def bind_cores(self, lane: Lane, count: int) -> None:
        if lane.shape.cpu_bind:
            cpus, centi_cpus = self.instance_type.vcpus, lane.shape.need.centi_cpus
            for _ in range(count):
                self.bound += cores.plan(cpus, self.bound, centi_cpus) or ()
