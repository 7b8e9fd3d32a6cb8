"""With several users: the workers that take nothing new until one user's container has room."""

import math
from collections.abc import Callable, Collection, Iterable

from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import PurchasePlan
from dispatcher.scheduler.policy.fairness import Shares
from dispatcher.scheduler.policy.learning import Horizons
from dispatcher.scheduler.policy.starvation import STARVED_AFTER_S, blocked, worker_to_hold
from dispatcher.scheduler.tenancy.isolation import HandOvers, user_of
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

WORKERS_FOR_EACH_HELD = 4


class Reservations:
    def __init__(
        self, shares: Shares, horizons: Horizons, may_hold: Callable[[Lane, Worker], bool]
    ) -> None:
        self._may_hold = may_hold
        self._shares = shares
        self._horizons = horizons
        self._for_size: dict[Worker, Lane] = {}
        self._for_isolation: dict[Worker, Lane] = {}

    def lane_for(self, worker: Worker) -> Lane | None:
        return self._for_size.get(worker) or self._for_isolation.get(worker)

    def used(self, worker: Worker, lane: Lane) -> bool:
        """Returns whether this container's start there ends a hold."""
        return self._for_size.get(worker) is lane and bool(self._for_size.pop(worker))

    def release_all(self) -> list[Worker]:
        released = [*self._for_size, *self._for_isolation]
        self._for_size, self._for_isolation = {}, {}
        return released

    def review(
        self, plan: PurchasePlan, workers: Collection[Worker], isolates: bool
    ) -> tuple[list[Worker], float]:
        """Returns the workers that are no longer held as they were, and when to look again."""
        before = self._for_size | self._for_isolation
        first: dict[str, Lane] = {}
        for lane in blocked(plan):
            first.setdefault(lane.owner, lane)
        if isolates:
            self._hand_over(plan, first.values(), workers)
        starved = [lane for lane in first.values() if not plan.prospects[lane].covered]
        due_at = self._hold_room(starved, [worker for worker in workers if worker.takes_work])
        after = self._for_size | self._for_isolation
        return [worker for worker, lane in before.items() if after.get(worker) is not lane], due_at

    def _hold_room(self, lanes: list[Lane], ready: list[Worker]) -> float:
        held = self._for_size = {
            worker: lane
            for worker, lane in self._for_size.items()
            if worker.takes_work and lane in lanes and worker not in self._for_isolation
        }
        due_at = math.inf
        for lane in lanes:
            if not lane.overtaken or lane in (*held.values(), *self._for_isolation.values()):
                continue
            is_new = self._shares.standing(lane.owner, now()).head_start
            if not is_new and now() < lane.waiting_since + STARVED_AFTER_S - 1e-6:
                due_at = min(due_at, lane.waiting_since + STARVED_AFTER_S)
            elif len(held) < max(1, len(ready) // WORKERS_FOR_EACH_HELD):
                free = [w for w in ready if w not in held and w not in self._for_isolation]
                gains = [worker for worker in free if not _is_full_of(lane, worker)]
                if worker := self._first_to_empty(lane, gains or free):
                    held[worker] = lane
        return due_at

    def _hand_over(
        self, plan: PurchasePlan, lanes: Collection[Lane], workers: Collection[Worker]
    ) -> None:
        wanted = set(lanes)
        # One that is being destroyed still counts, or a second would be given up in its place.
        held = self._for_isolation = {
            worker: lane
            for worker in workers
            if (lane := self._for_isolation.get(worker)) in wanted
            and lane is not None
            and (worker.takes_work or worker.state is SHUTDOWN)
            and user_of(worker) != lane.owner
        }
        hand_overs = HandOvers(self._shares, plan, held)
        for lane in lanes:
            choices = [worker for worker in workers if worker.takes_work and worker not in held]
            while worker := self._first_to_empty(lane, choices := hand_overs.owed(lane, choices)):
                held[worker] = lane
                hand_overs.add(worker, lane)
                choices.remove(worker)

    def _first_to_empty(self, lane: Lane, workers: Iterable[Worker]) -> Worker | None:
        by_token = {w.record.token: w for w in workers if self._may_hold(lane, w)}
        kinds = {token: worker.instance_type for token, worker in by_token.items()}
        token = worker_to_hold(lane, kinds, lambda token: self._horizons.left_s(token, now()))
        return by_token[token] if token else None


def _is_full_of(lane: Lane, worker: Worker) -> bool:
    """Then what ends there makes room for the lane, held or not."""
    alike = sum(run.need == lane.shape.need for run in worker.runs.values())
    return 0 < lane.shape.copies_in(worker.instance_type.size) <= alike
