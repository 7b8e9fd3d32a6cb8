"""Holds room for a container that a stream of smaller ones would keep waiting for ever."""

from collections.abc import Callable, Iterator, Mapping

from dispatcher.model.instance_type import InstanceType
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import PurchasePlan

STARVED_AFTER_S = 300.0


def blocked(plan: PurchasePlan) -> Iterator[Lane]:
    """The lanes of which some or all can be helped only by the end of our own work."""
    for lane, prospect in plan.prospects.items():
        if (
            prospect.obstacle
            and not prospect.held_back
            and (prospect.at_limit or lane.types[0].owned)
        ):
            yield lane


def first_blocked(plan: PurchasePlan) -> Lane | None:
    return next((lane for lane in blocked(plan) if not plan.prospects[lane].covered), None)


def worker_to_hold(
    lane: Lane, kinds: Mapping[str, InstanceType], left_s: Callable[[str], float]
) -> str | None:
    """The first to empty of those that could hold it; failing that, of those that can make way."""
    names, need = lane.type_names, lane.shape.need
    fitting = [w for w, kind in kinds.items() if kind.name in names and need.fits_in(kind.size)]
    choices = fitting or [worker for worker, kind in kinds.items() if lane.could_replace(kind)]
    return min(zip(map(left_s, choices), choices, strict=True))[1] if choices else None
