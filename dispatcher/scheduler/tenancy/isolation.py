"""`Isolation: user`: whose each instance is, and which should go to a user who has too few."""

from collections import Counter
from collections.abc import Iterable, Mapping

from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import PurchasePlan
from dispatcher.scheduler.policy.fairness import Shares
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

NOBODY = ""
"""The user of an instance that has served several, or we know not whom."""
SHORTEST_TENURE_S = 300.0
"""Where users outnumber instances they take turns, which must be worth their boots."""


def user_of(worker: Worker) -> str | None:
    """Whose work alone it takes. None is anyone's."""
    if worker.record.owned and not worker.runs:
        return None
    return worker.record.user or (NOBODY if worker.has_worked or worker.inherited else None)


class HandOvers:
    """How the fleet will be split once the instances that are changing hands have done so."""

    def __init__(
        self, shares: Shares, plan: PurchasePlan, under_way: Mapping[Worker, Lane]
    ) -> None:
        self._shares = shares
        self._gained: Counter[str | None] = Counter()
        self._served: Counter[Lane] = Counter()
        for lane, prospect in plan.prospects.items():
            self._gained[lane.owner] += prospect.covered * lane.shape.need.centi_cpus
            self._served[lane] = prospect.covered
        for worker, lane in under_way.items():
            self.add(worker, lane)

    def add(self, worker: Worker, lane: Lane) -> None:
        size = worker.instance_type.size
        self._gained[user_of(worker)] -= worker.used.centi_cpus
        self._gained[lane.owner] += size.centi_cpus
        self._served[lane] += lane.shape.copies_in(size) or 1

    def owed(self, lane: Lane, workers: Iterable[Worker]) -> list[Worker]:
        if self._served[lane] >= len(lane.entries):
            return []
        return [worker for worker in workers if self._is_owed(worker, lane.owner)]

    def _is_owed(self, worker: Worker, taker: str) -> bool:
        giver, shares = user_of(worker), self._shares
        if not giver or giver == taker:
            return False
        standing = shares.standing(taker, now())
        if standing.order >= shares.standing(giver, now()).order:
            return False
        has = self._has(taker)
        if not has and (standing.head_start or now() - worker.appeared_at >= SHORTEST_TENURE_S):
            return True
        # It costs a boot, so it must leave the two closer than they were.
        step = worker.used.centi_cpus * (1 / shares.share(taker) + 1 / shares.share(giver))
        return self._has(giver) - has > step / 2

    def _has(self, user: str) -> float:
        centi_cpus = self._shares.in_use(user).centi_cpus + self._gained[user]
        return centi_cpus / self._shares.share(user)
