"""Holds room for a container that a stream of smaller ones would keep waiting for ever."""

from collections.abc import Callable, Mapping

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import Plan

STARVED_AFTER_S = 300.0


def first_blocked(plan: Plan) -> Lane | None:
    """The first lane that only the end of our own work can help."""
    for lane, prospect in plan.prospects.items():
        if (
            prospect.obstacle
            and not prospect.covered
            and (prospect.at_limit or lane.types[0].owned)
        ):
            return lane
    return None


def worker_to_hold(
    lane: Lane, kinds: Mapping[str, InstanceType], left_s: Callable[[str], float]
) -> str | None:
    """The first to empty of those that could hold it; failing that, of those that can make way."""
    names, need = lane.type_names, lane.shape.need
    fitting = [w for w, kind in kinds.items() if kind.name in names and need.fits_in(kind.size)]
    clouds = {kind.cloud for kind in lane.types if not kind.owned}
    choices = fitting or [worker for worker, kind in kinds.items() if kind.cloud in clouds]
    return min(zip(map(left_s, choices), choices, strict=True))[1] if choices else None
