"""Why the backlog waits, a lane at a time."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from dispatcher.scheduler.passes import Passes
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import Prospect


class Why(StrEnum):
    """These names are public."""

    STARTING = "starting"
    PLACING = "placing"
    BOOT = "boot"
    SLOT = "slot"
    INSTANCE = "instance"
    HELD_BACK = "held_back"
    MISFIT = "misfit"
    PAUSED = "paused"
    RESTORE = "restore"
    DEPENDENCIES = "dependencies"
    THROTTLED = "throttled"
    HELD = "held"


class Wait(NamedTuple):
    why: Why
    reason: str
    owner: str
    size: int
    first: str | None = None
    """The uuid of the first in line."""


def waits(passes: Passes) -> Iterator[Wait]:
    for lane in passes.backlog.lanes():
        yield from _in_lane(lane, passes.plan.prospects.get(lane))
    for seat in passes.seats.by_worker.values():
        for lane in seat.waiting.lanes():
            yield _rest(lane, 0, Why.BOOT, "the instances that their strategy chose are not ready")


def _in_lane(lane: Lane, prospect: Prospect | None) -> Iterator[Wait]:
    if prospect is None:
        return
    ahead = 0
    for covered, type_name in prospect.coming:
        if (size := min(covered, len(lane.entries)) - ahead) > 0:
            reason = f"instances of type {type_name} are booting"
            yield Wait(Why.BOOT, reason, lane.owner, size, lane.entries[ahead][1])
            ahead += size
    if ahead == len(lane.entries):
        return
    if prospect.obstacle:
        why = Why.HELD_BACK if prospect.held_back else Why.INSTANCE
        yield _rest(lane, ahead, why, prospect.obstacle)
    else:
        reason = "a running container's slot is cheaper than a new instance"
        yield _rest(lane, ahead, Why.SLOT, reason)


def _rest(lane: Lane, ahead: int, why: Why, reason: str) -> Wait:
    return Wait(why, reason, lane.owner, len(lane.entries) - ahead, lane.entries[ahead][1])
