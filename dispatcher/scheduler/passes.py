"""The scheduler's two passes, which show the pool to the policy and carry out what it says."""

import math
import sys
from collections.abc import Callable, Iterable

from dispatcher.scheduler.forecast import Forecast
from dispatcher.scheduler.planned.seats import Seats
from dispatcher.scheduler.policy.backlog import Backlog, Lane
from dispatcher.scheduler.policy.buy import PurchasePlan, plan
from dispatcher.scheduler.policy.market import Allowance, Market, PriceHeadroom
from dispatcher.scheduler.policy.place import Placement, place
from dispatcher.scheduler.policy.plain import Plain
from dispatcher.scheduler.policy.protocol import Policy
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.starvation import STARVED_AFTER_S, first_blocked, worker_to_hold
from dispatcher.scheduler.policy.warm import OwnRoom
from dispatcher.scheduler.tenancy.reservations import Reservations
from dispatcher.scheduler.tenancy.sharing import Sharing
from dispatcher.scheduler.warm.pool import WarmPool
from dispatcher.scheduler.warm.warmth import Warmth
from dispatcher.worker.pool import Pool
from dispatcher.worker.states import IDLE
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

PLAN_GAP_S = 0.05
"""Planning looks at the whole backlog, so a stream of exits must not each set it off."""
REST_PER_PLANNING = 4
"""A slow plan is followed by a rest this many times as long, for exits and probes."""
LONGEST_PLAN_GAP_S = 2.0
SECOND_THOUGHTS_IN_A_BOOT = 20


class Passes:
    def __init__(
        self,
        pool: Pool,
        forecast: Forecast,
        policy: Policy,
        begin: Callable[[Placement, Worker], None],
        allowance: Callable[[], Allowance],
        sharing: Sharing,
        warmth: Warmth,
    ) -> None:
        self.backlog = Backlog()
        self.plan = PurchasePlan()
        self.policy = policy
        self.seats = Seats()
        # After a pass nothing in the backlog wants any room. So the next one need try only the
        # rooms that have changed, unless a new kind of container has come.
        self.changed_rooms: dict[Worker, None] = {}
        self.try_all_rooms = True
        self._pool = pool
        self._forecast = forecast
        self._begin = begin
        self._allowance = allowance
        self._sharing = sharing
        self._warmth = warmth
        self._reservations = Reservations(sharing.shares, forecast.horizons, warmth.may_be_held)
        self._bookings: dict[str, Room] = {}
        """By token, for workers that are on their way."""
        self._held: tuple[Lane, Worker] | None = None
        self._declined: list[Lane] = []
        self._plan_due_at = -math.inf
        self._review_at = math.inf
        self._stalled_until = -math.inf

    def start_over(self, policy: Policy) -> None:
        self.backlog, self.plan, self.policy = Backlog(), PurchasePlan(), policy
        self._held, self._declined = None, []
        self._reservations.release_all()
        for room in self._bookings.values():
            room.booked = []

    def run(self) -> float:
        """Returns how long the next run can wait if nothing happens."""
        if not self._warmth.active:
            return self._place_and_buy()
        self._claim_warm_room()
        if self._place_in_warm_room():
            self._claim_warm_room()
        wait_s = self._place_and_buy()
        return min(wait_s, self._warmth.refill(self.plan, self._market))

    def _claim_warm_room(self) -> None:
        if self._warmth.is_due():
            rooms = self._bookings.items()
            booked = {token for token, room in rooms if any(lane.entries for lane in room.booked)}
            booked |= self.seats.by_worker.keys()
            released = self._warmth.review(self.plan, self._market(), booked, self.unplanned_room)
            self.changed_rooms |= dict.fromkeys(released)

    def _place_in_warm_room(self) -> bool:
        waiting = len(self.backlog)
        claimants: dict[WarmPool, set[Lane]] = {}
        for lane in self.backlog.lanes():
            if pool := self._warmth.pool_for(lane):
                claimants.setdefault(pool, set()).add(lane)
        for pool, lanes in claimants.items():
            rooms, policy = {}, OwnRoom(pool.name, lanes)
            for worker, slots in self._warmth.free_slots(pool):
                room = self.unplanned_room(worker)
                room.free_slots, room.held_for = min(slots, room.free_slots), None
                rooms[room] = worker
            for placement in place(self.backlog, rooms, policy, self._market(), []):
                self._begin(placement, rooms[placement.room])
                self._warmth.taken(pool, rooms[placement.room])
        return len(self.backlog) < waiting

    def _place_and_buy(self) -> float:
        if now() >= self._review_at - 1e-6:
            self.try_all_rooms |= bool(self._declined)
            self._review_at, self._stalled_until = math.inf, -math.inf
        if self.try_all_rooms or not self._is_stalled():
            self._stalled_until = -math.inf
        self._place()
        if not self.backlog:
            self.plan, self._held = PurchasePlan(), None
            self._reservations.release_all()
            return math.inf
        due_at = max(self._plan_due_at, min(self._stalled_until, self._review_at))
        if now() < due_at - 1e-6:
            return due_at - now()
        began_at = now()
        self._buy()
        rest_s = min(REST_PER_PLANNING * (now() - began_at), LONGEST_PLAN_GAP_S)
        self._plan_due_at = now() + max(PLAN_GAP_S, rest_s)
        self._stalled_until = now() + LONGEST_PLAN_GAP_S if self._is_stalled() else -math.inf
        return self._review_at - now()

    def _is_stalled(self) -> bool:
        """With nothing to buy, book or give back, a new plan would only repeat the last."""
        fleets = self._pool.fleets.values()
        return not any(fleet.buyer.offer().headroom or fleet.not_at_work() for fleet in fleets)

    def unclaimed(self, lane: Lane) -> tuple[dict[Worker, Room], Market]:
        """The workers of the lane's types, with the room that no waiting work has a right to."""
        market, rooms = self._market(), {}
        waiting = [other for other in self.backlog.lanes() if market.allowance.left(other)]
        for worker in self._pool.workers():
            usable = worker.takes_work or worker.will_take_work
            if usable and worker.instance_type.name in lane.type_names:
                room = rooms[worker] = self._room(worker, self._warmth.pool_for(lane))
                booking = self._bookings.get(room.worker)
                booked = booking and any(other.entries for other in booking.booked)
                unoffered = self.try_all_rooms or worker in self.changed_rooms
                if booked or room.held_for or (unoffered and any(map(room.holds, waiting))):
                    room.free_slots = 0
        return rooms, market

    def land(self, planned: Backlog, worker: Worker) -> None:
        room = self._whole_room(worker)
        room.held_for = None
        for placement in place(planned, [room], Plain(), self.whole_market(), []):
            self._begin(placement._replace(reason="its submission's strategy chose it"), worker)

    def _market(self) -> Market:
        return self.seats.withhold_limits(self.whole_market())

    def whole_market(self) -> Market:
        fleets = self._pool.fleets
        offers = {name: fleet.buyer.offer() for name, fleet in fleets.items()}
        allowance = self._allowance()
        allowance.quota_of = self._sharing.quota
        return Market(
            now(),
            offers,
            lambda kind: fleets[kind.cloud].buyer.refusal(kind),
            allowance,
            price_headroom=self._price_headroom(),
            standing=self._sharing.standing,
            isolates=self._sharing.isolates,
        )

    def _price_headroom(self) -> PriceHeadroom:
        return PriceHeadroom.of(self._pool.price_per_hour, self._pool.max_price_per_hour)

    def _place(self) -> None:
        candidates: Iterable[Worker] = self.changed_rooms
        if self.try_all_rooms:
            candidates, self._declined = self._pool.workers(), []
        self.changed_rooms, self.try_all_rooms = {}, False
        if not self.backlog:
            return
        workers = {w.record.token: w for w in candidates if w.has_room and w.takes_work}
        if not workers:
            return
        rooms = [self._room(worker) for worker in workers.values()]
        for room in rooms:
            if booking := self._bookings.pop(room.worker, None):
                room.booked = booking.booked
        declined: list[Lane] = []
        market = self._market()
        for placement in place(self.backlog, rooms, self.policy, market, declined):
            worker = workers[placement.room.worker]
            if worker.state is IDLE and worker.has_worked:
                self._forecast.wanted(worker.instance_type)
            self._begin(placement, worker)
            if placement.room.held_for and self._reservations.used(worker, placement.lane):
                self.changed_rooms[worker], self._review_at = None, now()
        self._declined = self._declined or declined
        # Rooms that were passed over for a limit will not change when that gives way.
        self.try_all_rooms |= market.allowance.used_up

    def _buy(self) -> None:
        fleets, market = self._pool.fleets, self._market()
        self._forecast.count_spot(fleets.values())
        workers = (worker for fleet in fleets.values() for worker in fleet.not_at_work())
        coming = sorted((w for w in workers if w.will_take_work), key=lambda w: w.appeared_at)
        earlier, self._bookings = self._bookings, {w.record.token: self._room(w) for w in coming}
        for token, room in self._bookings.items():
            room.bought_for = earlier[token].bought_for if token in earlier else None
        self.plan = plan(self.backlog.lanes(), self._bookings.values(), self.policy, market)
        for room, reason in self.plan.purchases:
            kind = room.instance_type
            worker = fleets[kind.cloud].buyer.buy(kind, reason)
            self._sharing.assign(worker, room.user)
            self._bookings[worker.record.token] = room
            self._forecast.wanted(kind)
        for name, fleet in fleets.items():
            if wanted := {t: n for t, n in self.plan.crowded_out.items() if t.cloud == name}:
                fleet.buyer.make_way(wanted)
        if self.plan.priced_out:
            self._pool.give_back(self.plan.priced_out - self._price_headroom().left)
        if self._sharing.shares.users:
            self._reserve()
        else:
            self._hold_room()
        for lane, prospect in self.plan.prospects.items():
            if prospect.covered < len(lane.entries) and (self._declined or not prospect.obstacle):
                gap_s = self.policy.patience_s(lane, market) / SECOND_THOUGHTS_IN_A_BOOT
                self._review_at = min(self._review_at, now() + max(gap_s, PLAN_GAP_S))

    def _reserve(self) -> None:
        workers = list(self._pool.workers())
        released, due_at = self._reservations.review(self.plan, workers, self._sharing.isolates)
        self.changed_rooms |= dict.fromkeys(released)
        self._review_at = min(self._review_at, now() if released else due_at)

    def _hold_room(self) -> None:
        lane = first_blocked(self.plan)
        if self._held:
            if self._held[0] is lane and self._held[1].takes_work:
                return
            self.changed_rooms[self._held[1]] = None
            self._held, self._review_at = None, now()
        if lane is None:
            return
        if now() < lane.waiting_since + STARVED_AFTER_S - 1e-6:
            self._review_at = min(self._review_at, lane.waiting_since + STARVED_AFTER_S)
            return
        workers = (w for w in self._pool.workers() if self._warmth.may_be_held(lane, w))
        ready = {w.record.token: w for w in workers if w.takes_work}
        kinds = {token: worker.instance_type for token, worker in ready.items()}
        left_s, moment = self._forecast.horizons.left_s, now()
        if token := worker_to_hold(lane, kinds, lambda token: left_s(token, moment)):
            self._held = lane, ready[token]

    def _held_for(self, worker: Worker) -> Lane | None:
        held = self._held[0] if self._held and self._held[1] is worker else None
        return held or self._reservations.lane_for(worker)

    def _room(self, worker: Worker, own: WarmPool | None = None) -> Room:
        return self._warmth.withhold(self.unplanned_room(worker), but=own)

    def unplanned_room(self, worker: Worker) -> Room:
        """Warm room included: a pool can find that elsewhere, but a plan was promised."""
        return self.seats.withhold_room(self._whole_room(worker))

    def _whole_room(self, worker: Worker) -> Room:
        slots = worker.settings.max_running_containers_per_instance or sys.maxsize
        return Room(
            worker=worker.record.token,
            instance_type=worker.instance_type,
            free=worker.instance_type.size.minus(worker.used),
            free_slots=slots - worker.slots_used,
            containers=worker.slots_used,
            bound=worker.bound,
            held_for=self._held_for(worker),
            user=self._sharing.user_of(worker),
            isolates=self._sharing.isolates,
        )
