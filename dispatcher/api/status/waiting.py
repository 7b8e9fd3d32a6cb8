"""Gives every container that does not run yet a reason, a group at a time."""

from collections import Counter

from dispatcher.api.monitoring.census import Census, Stance
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.scheduler.waits import Wait, Why

_BY_STANCE = {
    Stance.STARTING: (Why.STARTING, "they have an instance, and are starting there"),
    Stance.HELD: (Why.HELD, "their priority is 0"),
    Stance.DEPENDENT: (Why.DEPENDENCIES, "earlier containers have yet to finish"),
    Stance.THROTTLED: (Why.THROTTLED, "their submission is at its max_running"),
}


def all_waits(scheduler: Scheduler, census: Census) -> list[Wait]:
    standstill = scheduler.standstill
    found = [] if standstill else list(scheduler.waits())
    unexplained: Counter[str] = Counter()
    for wait in found:
        unexplained[wait.owner] -= wait.size
    for group in census.all:
        owner, stance = group.example.owner, group.stance
        queued = stance not in (Stance.RUNNING, Stance.STARTING)
        if queued and scheduler.has_misfits and (misfit := scheduler.misfit(group.example)):
            found.append(Wait(Why.MISFIT, misfit, owner, group.size))
        elif stance is Stance.RUNNABLE:
            unexplained[owner] += group.size
        elif stance is not Stance.RUNNING:
            found.append(Wait(*_BY_STANCE[stance], owner, group.size))
    why = Why.PLACING, "they are about to be placed"
    if standstill:
        why = Why.PAUSED if standstill == scheduler.maintenance.status else Why.RESTORE, standstill
    return found + [Wait(*why, owner, size) for owner, size in (+unexplained).items()]
