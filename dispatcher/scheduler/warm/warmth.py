"""Keeps the warm pools' room out of other work's reach, and fills it again."""

import math
import sys
from collections.abc import Callable, Collection, Iterator

from dispatcher.config.schema import Config
from dispatcher.model.container import Container, Spec, Step
from dispatcher.model.resources import Resources
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import PurchasePlan
from dispatcher.scheduler.policy.fit import EligibleTypes
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.policy.room import Room
from dispatcher.scheduler.policy.starvation import STARVED_AFTER_S, blocked
from dispatcher.scheduler.policy.warm import Claims, Site, Want, claim
from dispatcher.scheduler.tenancy.isolation import user_of
from dispatcher.scheduler.warm.images import WarmImage, pins_of
from dispatcher.scheduler.warm.pool import WarmPool
from dispatcher.worker.pool import Pool
from dispatcher.worker.states import BOOTING, IDLE, SHUTDOWN
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

TIDY_GAP_S = 1.0
"""Full pools are moved to better workers at most this often, since that looks at every worker."""


class Warmth:
    def __init__(self, pool: Pool, wake: Callable[[], None]) -> None:
        self.pools: dict[str, WarmPool] = {}
        self.active = False
        """Unless it is, the passes leave all this out."""
        self._pool = pool
        self._wake = wake
        self._kept: dict[str, Worker] = {}
        self._loans: dict[Lane, Worker] = {}
        self._isolates = False
        self._refill_s = math.inf
        self._review_at = -math.inf
        self._reviewed = False
        self._reconfigured = False

    def configure(self, config: Config, menu: EligibleTypes) -> None:
        before, self.pools = self.pools, {}
        images = {name: pool.image for name, pool in before.items() if pool.image}
        environments = config.dispatch.environments.items()
        for name, settings in sorted(environments, key=lambda e: -e[1].vcpus * e[1].warm):
            if not settings.warm:
                continue
            image = None
            if name in images and images[name].name == settings.image:
                image = images.pop(name)
            elif settings.image:
                image = WarmImage(settings.image, self._pool.context, self._image_changed)
                image.recall(name, (worker.record for worker in self._pool.workers()))
            shape = menu.shape(Container("", 0, Spec((Step(()),), settings.resources), 0, ""))
            want = Want(shape.need, settings.warm, menu.eligible(shape))
            misfit = None if want.types else menu.explain_misfit(shape)
            pool = before.get(name) or WarmPool(name, settings, want, image, misfit)
            pool.settings, pool.want, pool.image, pool.misfit = settings, want, image, misfit
            self.pools[name] = pool
        for image in images.values():
            image.close()
        self._kept = {w.record.token: w for w in self._pool.workers() if w.is_warm}
        self._isolates = config.dispatch.isolation == "user"
        self._refill_s = max(cloud.timeout_booting_s for cloud in config.clouds.values())
        self._review_at, self._reconfigured, self._loans = -math.inf, True, {}
        self.active = bool(self.pools or self._kept)

    def stand_down(self, why: str) -> None:
        """Let every worker go, until the next review. The pools keep their pinned images."""
        for pool in self.pools.values():
            pool.claims, pool.obstacle, pool.short_since = Claims(), why, None
            if pool.image:
                pool.image.keep_on(())
        before, self._kept = self._kept, {}
        self._mark(before, booked=before)

    def _image_changed(self) -> None:
        self._review_at = -math.inf
        self._wake()

    # What the passes ask

    def pool_for(self, lane: Lane) -> WarmPool | None:
        """Its environment's, unless it has outgrown a slot, as by an update or a retry."""
        pool, need = self.pools.get(lane.shape.environment or ""), lane.shape.need
        return pool if pool and need._replace(scratch_bytes=0).fits_in(pool.want.need) else None

    def withhold(self, room: Room, but: WarmPool | None = None) -> Room:
        """Take the pools' claims out of a worker's room."""
        if room.worker in self._kept:
            kept, slots = self._claimed(room.worker, but)
            room.free, room.free_slots = room.free.minus(kept), room.free_slots - slots
            if self._isolates and not (but and but.claims.on(room.worker)):
                room.free_slots = 0  # One container would make all of it that user's.
        return room

    def leaves_room_for(self, lane: Lane, worker: Worker) -> bool:
        """Whether the lane could run there beside the claims, once all else has ended."""
        kind = worker.instance_type
        kept, slots = self._claimed(worker.record.token, but=self.pool_for(lane))
        fits = lane.shape.need.fits_in(kind.size.minus(kept)) and slots < _slots(worker)
        return fits and kind.name in lane.type_names and not (slots and self._isolates)

    def may_be_held(self, lane: Lane, worker: Worker) -> bool:
        return not worker.is_warm or self.leaves_room_for(lane, worker)

    def free_slots(self, pool: WarmPool) -> Iterator[tuple[Worker, int]]:
        for token, slots in pool.claims.free.items():
            if (worker := self._kept[token]).takes_work:
                yield worker, slots

    def taken(self, pool: WarmPool, worker: Worker) -> None:
        """The worker's latest run has one of the pool's slots."""
        pool.count_taken()
        pool.taken.append(next(reversed(worker.runs.values())))
        self._review_at = -math.inf

    def pinned(self, spec: Spec) -> Spec:
        pool = self.pools.get(spec.environment or "")
        return pool.image.applied_to(spec) if pool and pool.image else spec

    def problem(self, pool: WarmPool) -> str | None:
        return pool.problem(now(), self._refill_s)

    def problems(self) -> list[str]:
        return list(filter(None, map(self.problem, self.pools.values())))

    def _claimed(self, token: str, but: WarmPool | None = None) -> tuple[Resources, int]:
        kept, total = Resources(), 0
        for pool in self.pools.values():
            slots = 0 if pool is but else pool.claims.on(token)
            kept, total = kept.plus(pool.want.need, slots), total + slots
        return kept, total

    # Claiming

    def is_due(self) -> bool:
        if now() >= self._review_at - 1e-6:
            return True
        if any(pool.ready < pool.settings.warm for pool in self.pools.values()):
            return True
        return not all(
            worker.takes_work
            and worker.used.plus(self._claimed(token)[0]).fits_in(worker.instance_type.size)
            for token, worker in self._kept.items()
        )

    def review(
        self,
        plan: PurchasePlan,
        market: Market,
        booked: Collection[str],
        room_of: Callable[[Worker], Room],
    ) -> list[Worker]:
        """Share the workers out afresh. Returns those that had a claim, and so may have room."""
        workers = {
            w.record.token: w
            for w in self._pool.workers()
            if (w.takes_work or w.will_take_work)
            and w not in self._loans.values()
            and not (self._isolates and user_of(w) is not None)
        }
        sites = [_site(w, token in booked, room_of(w)) for token, w in workers.items()]
        pressed = {self.pool_for(lane) for lane in blocked(plan) if lane.entries}
        for pool in self.pools.values():
            # Or its backlog would get every slot that comes free, ahead of all other work.
            in_use = pool.count_taken() if pool in pressed else 0
            pool.target = max(0, pool.settings.warm - in_use)
            pool.claims = claim(pool.want, pool.target, sites, pool.claims, pool.has_image, market)
            pool.note_level(now())
            if pool.image:
                pool.image.keep_on(workers[token] for token in pool.workers)
        before = self._kept
        self._kept = {token: workers[token] for p in self.pools.values() for token in p.workers}
        self._mark(before, booked)
        self._review_at, self._reviewed, self._reconfigured = now() + TIDY_GAP_S, True, False
        self.active = bool(self.pools)
        return list(before.values())

    def _mark(self, before: dict[str, Worker], booked: Collection[str]) -> None:
        pins = pins_of({name: pool.image for name, pool in self.pools.items() if pool.image})
        for worker in self._kept.values():
            worker.mark_warm(True)
            if worker.record.pins != pins:
                worker.pin_images(pins)
        for token, worker in before.items():
            if token in self._kept or worker.record.gone_at is not None:
                continue
            if worker.record.pins:
                worker.pin_images({})
            unwanted = self._reconfigured and worker.state is BOOTING and token not in booked
            if unwanted and worker.will_take_work and not worker.record.owned:
                worker.shut_down("the warm pool that it was for no longer wants it")
            # A VM's last minute is still the pool's doing.
            if worker.state is not SHUTDOWN:
                worker.mark_warm(False)

    # Buying and yielding

    def refill(self, plan: PurchasePlan, market: Callable[[], Market]) -> float:
        """Real work has had its turn to buy. Returns how long the next pass can wait."""
        reviewed, self._reviewed = self._reviewed, False
        changed = self._lend(plan)
        if reviewed:
            changed |= self._obey_limits()
            # One at a time, since the next may find room on what this one has bought.
            changed |= any(self._buy_for(pool, plan, market) for pool in self.pools.values())
        if changed:
            self._review_at = -math.inf
            return 0.0
        wait_s = math.inf if reviewed else self._review_at - now()
        return min([wait_s, *map(self._resync, self.pools.values())])

    def _buy_for(self, pool: WarmPool, plan: PurchasePlan, look: Callable[[], Market]) -> bool:
        missing, bought = pool.target - sum(pool.claims.homes.values()), False
        pool.obstacle = None
        if missing <= 0 or pool.misfit:
            return False
        market = look()
        kinds = pool.want.economical(market)
        wanted_by_work = {kind.cloud for kind in plan.crowded_out}
        while missing > 0:
            on_sale = [kind for kind in kinds if not kind.owned and market.sells(kind)]
            open_to_us = [kind for kind in on_sale if kind.cloud not in wanted_by_work]
            if plan.priced_out or not open_to_us:
                refusal = market.why_not(next((k for k in kinds if not k.owned), kinds[0]))
                pool.obstacle = refusal or "waiting containers need all that can be bought"
                break
            kind = pool.want.best_buy(missing, open_to_us, market)
            if market.offers[kind.cloud].turns <= 0:
                pool.obstacle = f"{kind.name} is to be created as soon as the cloud allows"
                break
            self._pool.fleets[kind.cloud].buyer.buy(kind, f"to keep {pool.name} warm")
            missing -= pool.want.slots_in(kind, market)
            market, bought = market.after_buying(kind), True
        return bought

    def _lend(self, plan: PurchasePlan) -> bool:
        """Give up one worker to a lane that could otherwise never run."""
        ended = [
            lane
            for lane, lent in self._loans.items()
            if not (lane.entries and lent.takes_work) or self._has_a_place(lane, but=lent)
        ]
        for lane in ended:
            del self._loans[lane]
        for lane, prospect in plan.prospects.items():
            excused = prospect.covered or prospect.awaits_turn or prospect.held_back
            if excused or not (prospect.obstacle and lane.entries) or lane in self._loans:
                continue
            if not self._has_a_place(lane) and (worker := self._to_lend(lane, prospect.at_limit)):
                self._loans[lane] = worker
                return True
        return bool(ended)

    def _has_a_place(self, lane: Lane, but: Worker | None = None) -> bool:
        others = (w for w in self._pool.workers() if w is not but and w.takes_work)
        return any(self.leaves_room_for(lane, worker) for worker in others)

    def _to_lend(self, lane: Lane, at_limit: bool) -> Worker | None:
        kept = [worker for worker in self._kept.values() if worker.takes_work]
        choices = [
            worker
            for worker in kept
            if worker.instance_type.name in lane.type_names
            and lane.shape.need.fits_in(worker.instance_type.size)
        ]
        if not choices and at_limit:
            # One must make way for another type, and those that no pool keeps go first.
            in_the_way = [w for w in self._pool.workers() if lane.could_replace(w.instance_type)]
            rest = [worker for worker in in_the_way if not worker.is_warm]
            overdue = now() >= lane.waiting_since + STARVED_AFTER_S - 1e-6
            if not rest or (overdue and all(worker.state is not SHUTDOWN for worker in rest)):
                choices = [worker for worker in kept if lane.could_replace(worker.instance_type)]
        return min(choices, key=lambda worker: worker.slots_used, default=None)

    def _obey_limits(self) -> bool:
        """A limit may have been lowered, and no idle time would ever end a warm worker."""
        staying = [
            worker
            for worker in self._pool.workers()
            if worker.state is not SHUTDOWN and (worker.is_warm or worker.state is not IDLE)
        ]
        cap = self._pool.max_price_per_hour
        too_dear = cap and round(math.fsum(w.counted_price for w in staying) - cap, 9) > 0
        for worker in self._kept.values():
            if worker.state is IDLE and not worker.record.owned:
                count = sum(other.record.cloud == worker.record.cloud for other in staying)
                if too_dear or 0 < worker.settings.max_instances < count:
                    limit = "MaxPricePerHour" if too_dear else "MaxInstances"
                    worker.shut_down(f"it was only kept warm, and the fleet is over {limit}")
                    return True
        return False

    def _resync(self, pool: WarmPool) -> float:
        """A lasting shortfall may mean that our picture of the fleet is wrong."""
        if pool.short_since is None:
            return math.inf
        if now() >= pool.resynced_at + self._refill_s - 1e-6:
            pool.resynced_at = now()
            for fleet in self._pool.fleets.values():
                self._pool.context.tasks.spawn(fleet.lister.list_now())
            for token in pool.workers:
                self._kept[token].probe_soon()
        return pool.resynced_at + self._refill_s - now()


def _slots(worker: Worker) -> int:
    return worker.settings.max_running_containers_per_instance or sys.maxsize


def _site(worker: Worker, booked: bool, room: Room) -> Site:
    kind, slots, held_for = worker.instance_type, _slots(worker), room.held_for
    site = Site(
        room.worker, kind, worker.takes_work, room.free, room.free_slots, kind.size, slots, booked
    )
    if held_for and held_for.entries:
        site.size, site.slots = kind.size.minus(held_for.shape.need), slots - 1
    return site
