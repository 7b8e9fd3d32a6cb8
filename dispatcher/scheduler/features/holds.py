"""Holds a worker for a container that a stream of other work would keep waiting for ever."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from dispatcher.config.schema import Config
from dispatcher.scheduler.claims import Claim, Purpose, Rank, user_of
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import STARVED_AFTER_S, PurchasePlan
from dispatcher.scheduler.policy.fairness import Shares
from dispatcher.scheduler.policy.fit import EligibleTypes
from dispatcher.scheduler.policy.place import Placement
from dispatcher.scheduler.protocols import Feature, Workers
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.run import Run
from dispatcher.worker.states import SHUTDOWN
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

STARVED = Purpose("a large container has waited too long", Rank.HELD)
HAND_OVER = Purpose("under isolation, another user has too few workers", Rank.HELD)

WORKERS_FOR_EACH_HELD = 4
SHORTEST_TENURE_S = 300.0
"""Where users outnumber instances they take turns, which must be worth their boots."""


class Holds(Feature):
    """After each plan, holds the workers that should empty for lanes that a limit blocks.

    A held worker takes nothing that is behind its lane, and running work is never stopped. Once
    it has room, it runs the lane's container; if it is of the wrong type or another user's, it
    idles and so makes way for one that suits.
    """

    def __init__(self, scheduler: Scheduler, pool: Workers, shares: Shares) -> None:
        self._pool = pool
        self._claims = scheduler.claims
        self._passes = scheduler.passes
        self._forecast = scheduler.forecast
        self._shares = shares

    def configure(self, config: Config, types: EligibleTypes, paused: str | None) -> None:
        self._has_users = bool(config.dispatch.users)

    def purchases_planned(self, plan: PurchasePlan) -> None:
        blocked = list(plan.blocked())
        handed_over = self._hand_overs(plan, blocked) if self._claims.isolates else {}
        starved = _first_of_each_user(b for b in blocked if not plan.prospects[b].covered)
        self._hold(HAND_OVER, handed_over)
        self._hold(STARVED, self._for_starved(starved, handed_over))

    def began(self, run: Run, placement: Placement) -> None:
        """With several users a hold serves one container, or it would outlast its user's turn."""
        used = placement.room.held_for is placement.lane and self._has_users
        if used and Claim(run.worker.token, lane=placement.lane) in self._claims.of(STARVED):
            self._claims.replace(STARVED, (), on=run.worker.token)
            self._passes.review_at(now())

    def _held(self, purpose: Purpose) -> dict[Worker, Lane]:
        found = ((self._pool.worker_by_token(c.worker), c.lane) for c in self._claims.of(purpose))
        return {worker: lane for worker, lane in found if worker and lane}

    def _hold(self, purpose: Purpose, held: Mapping[Worker, Lane]) -> None:
        self._claims.replace(purpose, (Claim(w.token, lane=lane) for w, lane in held.items()))

    def _for_starved(
        self, lanes: Collection[Lane], handed_over: Mapping[Worker, Lane]
    ) -> dict[Worker, Lane]:
        held = {
            worker: lane
            for worker, lane in self._held(STARVED).items()
            if lane in lanes and worker.takes_work and worker not in handed_over
            if _suits(worker, lane) or lane.could_replace(worker.instance_type)
        }
        for lane in lanes:
            if lane in (*held.values(), *handed_over.values()) or not self._is_starved(lane):
                continue
            ready = [worker for worker in self._pool.workers() if worker.takes_work]
            if len(held) < max(1, len(ready) // WORKERS_FOR_EACH_HELD):
                free = [w for w in ready if w not in held and w not in handed_over]
                # A user gains no share by a hold on a worker that is full of their own work.
                gains = [w for w in free if not (self._has_users and _is_full_of(lane, w))]
                if worker := self._first_to_empty(lane, gains or free):
                    held[worker] = lane
        return held

    def _is_starved(self, lane: Lane) -> bool:
        """If only time is lacking, a new plan is asked for when that will have passed."""
        if self._has_users:
            # A long wait for its user's turn is no starvation.
            if not lane.overtaken:
                return False
            if self._shares.standing(lane.owner, now()).head_start:
                return True
        due_at = lane.waiting_since + STARVED_AFTER_S
        if early := now() < due_at - 1e-6:
            self._passes.review_at(due_at)
        return not early

    def _hand_overs(self, plan: PurchasePlan, blocked: list[Lane]) -> dict[Worker, Lane]:
        lanes = _first_of_each_user(blocked)
        # One that is being destroyed still counts, or a second would be given up in its place.
        held = {
            worker: lane
            for worker, lane in self._held(HAND_OVER).items()
            if lane in lanes and user_of(worker) != lane.owner
            if worker.takes_work or worker.state is SHUTDOWN
        }
        split = _Split(self._shares, plan, held)
        for lane in lanes:
            choices = [w for w in self._pool.workers() if w.takes_work and w not in held]
            while worker := self._first_to_empty(lane, choices := split.owed(lane, choices)):
                held[worker] = lane
                split.add(worker, lane)
                choices.remove(worker)
        return held

    def _first_to_empty(self, lane: Lane, workers: Iterable[Worker]) -> Worker | None:
        """Of those that could run it; failing that, of those that could make way."""
        claims = self._claims
        free = [w for w in workers if not claims.keeps(w) or claims.leaves_room_for(lane, w)]
        choices = [worker for worker in free if _suits(worker, lane)]
        choices = choices or [w for w in free if lane.could_replace(w.instance_type)]
        return min(choices, key=lambda w: (self._forecast.left_s(w), w.token), default=None)


def _first_of_each_user(lanes: Iterable[Lane]) -> list[Lane]:
    first: dict[str, Lane] = {}
    for lane in lanes:
        first.setdefault(lane.owner, lane)
    return list(first.values())


def _suits(worker: Worker, lane: Lane) -> bool:
    kind = worker.instance_type
    return kind.name in lane.type_names and lane.shape.need.fits_in(kind.size)


def _is_full_of(lane: Lane, worker: Worker) -> bool:
    """Then what ends there makes room for the lane, held or not."""
    alike = sum(run.need == lane.shape.need for run in worker.runs.values())
    return 0 < lane.shape.copies_in(worker.instance_type.size) <= alike


class _Split:
    """Each user's part of the fleet, once the instances that are changing hands have done so."""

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
