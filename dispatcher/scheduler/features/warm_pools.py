"""Warm pools: room that is kept ready for an environment."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dispatcher.config.schema import Config
from dispatcher.config.sections.environments import EnvironmentSettings
from dispatcher.model.container import Container, Spec, Step
from dispatcher.model.resources import Resources
from dispatcher.scheduler.claims import Claim, Purpose, Rank, most_slots, user_of
from dispatcher.scheduler.features.warm_images import WarmImage, pins_of
from dispatcher.scheduler.policy.backlog import Lane
from dispatcher.scheduler.policy.buy import STARVED_AFTER_S, PurchasePlan
from dispatcher.scheduler.policy.fit import EligibleTypes
from dispatcher.scheduler.policy.place import place
from dispatcher.scheduler.policy.warm import OwnSlots, Slots, WarmHost, WarmTarget, allocate
from dispatcher.scheduler.protocols import Feature
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.states import BOOTING, IDLE, SHUTDOWN
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

WARM = Purpose("it is kept warm for an environment", Rank.SET_ASIDE)

TIDY_GAP_S = 1.0
"""Full pools are moved to better workers at most this often, since that looks at every worker."""


@dataclass(eq=False, slots=True)
class WarmPool:
    """One environment's pool: what it wants, what it has, and whether that is enough."""

    name: str
    settings: EnvironmentSettings
    want: WarmTarget
    image: WarmImage | None
    misfit: str | None
    slots: Slots = field(default_factory=Slots)
    target: int = 0
    """Less than `Warm` only while its own containers queue at a limit."""
    obstacle: str | None = None
    """What kept us from buying the rest."""
    taken: list[Run] = field(default_factory=list)
    short_since: float | None = None
    resynced_at: float = 0.0

    def serves(self, lane: Lane) -> bool:
        """It serves its environment's lanes, unless they have outgrown a slot, as by a retry."""
        need = lane.shape.need._replace(scratch_bytes=0)
        return lane.shape.environment == self.name and need.fits_in(self.want.need)

    def claims(self) -> Iterator[Claim]:
        for token in self.workers:
            count = self.slots.on(token)
            yield Claim(token, Resources().plus(self.want.need, count), count, open_to=self.serves)

    def has_image(self, worker: str) -> bool:
        return self.image is None or worker in self.image.present

    @property
    def ready(self) -> int:
        return sum(count for worker, count in self.slots.free.items() if self.has_image(worker))

    @property
    def coming(self) -> int:
        """Slots that wait for a boot or a pull."""
        errors = self.image.errors if self.image else {}
        pulling = sum(n for worker, n in self.slots.free.items() if worker not in errors)
        return pulling - self.ready + sum(self.slots.booting.values())

    @property
    def workers(self) -> Iterable[str]:
        slots = self.slots
        return {**slots.free, **slots.booting, **slots.occupied, **slots.preferred}

    @property
    def shortfall(self) -> str | None:
        """Why it is not full."""
        if self.ready >= self.settings.warm:
            return None
        if self.ready + self.coming >= self.settings.warm:
            return "waiting for a boot" if self.slots.booting else "pulling its image"
        errors = self.image.errors if self.image else {}
        failed = next((errors[worker] for worker in self.slots.free if worker in errors), None)
        return self.misfit or failed or self.obstacle or "its own containers wait for room"

    def count_taken(self) -> int:
        self.taken = [run for run in self.taken if run.stage is not Stage.OVER]
        return len(self.taken)

    def note_level(self, now: float) -> None:
        if self.ready >= self.settings.min_ready * self.settings.warm:
            self.short_since = None
        elif self.short_since is None:
            self.short_since = self.resynced_at = now

    def problem(self, now: float, refill_s: float) -> str | None:
        """A refill that is under way is no trouble, unless it has taken `refill_s`."""
        if self.short_since is None:
            return None
        enough = self.ready + self.coming >= self.settings.min_ready * self.settings.warm
        if enough and now - self.short_since < refill_s:
            return None
        level = f"{self.ready} of {self.settings.warm} slots are warm"
        return f"environment {self.name}: {level}: {self.shortfall}"


class WarmPools(Feature):
    """Claims each pool's slots, starts the environment's containers in them, and refills them.

    The pools claim before the passes, which see only what is left. They buy after the passes,
    so that real work has the first turn. With no pool, none of this runs.
    """

    def __init__(self, scheduler: Scheduler, pool: Pool) -> None:
        self.pools: dict[str, WarmPool] = {}
        self._scheduler = scheduler
        self._claims = scheduler.claims
        self._passes = scheduler.passes
        self._pool = pool
        self._active = False
        self._kept: dict[str, Worker] = {}
        """By token: the workers that are marked as warm."""
        self._loans: dict[Lane, Worker] = {}
        self._refill_s = math.inf
        self._review_at = -math.inf
        self._reviewed = False
        self._reconfigured = False

    def configure(self, config: Config, types: EligibleTypes, paused: str | None) -> None:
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
            shape = types.shape(Container("", 0, Spec((Step(()),), settings.resources), 0, ""))
            want = WarmTarget(shape.need, settings.warm, types.eligible(shape))
            misfit = None if want.types else types.explain_misfit(shape)
            pool = before.get(name) or WarmPool(name, settings, want, image, misfit)
            pool.settings, pool.want, pool.image, pool.misfit = settings, want, image, misfit
            self.pools[name] = pool
        for image in images.values():
            image.close()
        self._kept = {w.token: w for w in self._pool.workers() if w.is_warm}
        self._price_cap = config.dispatch.max_price_per_hour
        self._refill_s = max(cloud.timeout_booting_s for cloud in config.clouds.values())
        self._review_at, self._reconfigured, self._loans = -math.inf, True, {}
        self._active = bool(self.pools or self._kept)
        if paused:
            self._stand_down(paused)
        self._claim()

    def prepare(self, spec: Spec) -> Spec:
        pool = self.pools.get(spec.environment or "")
        return pool.image.applied_to(spec) if pool and pool.image else spec

    def problem(self, pool: WarmPool) -> str | None:
        return pool.problem(now(), self._refill_s)

    def _stand_down(self, why: str) -> None:
        """Let every worker go, until the next review. The pools keep their pinned images."""
        for pool in self.pools.values():
            pool.slots, pool.obstacle, pool.short_since = Slots(), why, None
            if pool.image:
                pool.image.keep_on(())
        before, self._kept = self._kept, {}
        for worker in before.values():
            self._let_go(worker, may_cancel=False)

    def _image_changed(self) -> None:
        self._review_at = -math.inf
        self._scheduler.wake()

    # Claiming

    def before_passes(self) -> float:
        if self._active:
            if self._is_due():
                self._review()
            if sum(map(self._start_in_own_slots, self.pools.values())):
                self._review()
        return math.inf

    def _start_in_own_slots(self, pool: WarmPool) -> bool:
        backlog = self._passes.backlog
        if not (lanes := set(filter(pool.serves, backlog.lanes()))):
            return False
        rooms, waiting = {}, len(backlog)
        for token, count in pool.slots.free.items():
            if (worker := self._kept[token]).takes_work:
                room = self._claims.room(worker, WARM.rank)
                room.free_slots = min(count, room.free_slots)
                rooms[room] = worker
        pool.count_taken()
        for placement in place(backlog, rooms, OwnSlots(pool.name, lanes), self._passes.market()):
            pool.taken.append(self._scheduler.begin(placement, rooms[placement.room]))
        return len(backlog) < waiting

    def _is_due(self) -> bool:
        if now() >= self._review_at - 1e-6:
            return True
        if any(pool.ready < pool.settings.warm for pool in self.pools.values()):
            return True
        return not all(
            w.takes_work and min(self._claims.room(w).free) >= 0 for w in self._kept.values()
        )

    def _review(self) -> None:
        """Share the workers out among the pools afresh."""
        workers = {
            w.token: w
            for w in self._pool.workers()
            if (w.takes_work or w.will_take_work)
            and w not in self._loans.values()
            and not (self._claims.isolates and user_of(w) is not None)
        }
        hosts, market = list(map(self._host, workers.values())), self._passes.market()
        blocked = [lane for lane in self._passes.plan.blocked() if lane.entries]
        for pool in self.pools.values():
            # Or its backlog would get every slot that comes free, ahead of all other work.
            in_use = pool.count_taken() if any(map(pool.serves, blocked)) else 0
            pool.target = max(0, pool.settings.warm - in_use)
            pool.slots = allocate(pool.want, pool.target, hosts, pool.slots, pool.has_image, market)
            pool.note_level(now())
            if pool.image:
                pool.image.keep_on(workers[token] for token in pool.workers)
        before = self._kept
        self._kept = {token: workers[token] for p in self.pools.values() for token in p.workers}
        self._claim()
        pins = pins_of({name: pool.image for name, pool in self.pools.items() if pool.image})
        for worker in self._kept.values():
            worker.mark_warm(True)
            worker.pin_images(pins)
        for token, worker in before.items():
            if token not in self._kept:
                self._let_go(worker, may_cancel=self._reconfigured and not self._is_awaited(worker))
        self._review_at, self._reviewed, self._reconfigured = now() + TIDY_GAP_S, True, False
        self._active = bool(self.pools)

    def _claim(self) -> None:
        self._claims.replace(WARM, (claim for p in self.pools.values() for claim in p.claims()))

    def _host(self, worker: Worker) -> WarmHost:
        room = self._claims.room(worker, WARM.rank)
        size, slots = worker.instance_type.size, most_slots(worker)
        if held_for := self._claims.waiting_lane(worker.token, Rank.HELD):
            size, slots = size.minus(held_for.shape.need), slots - 1
        ready, awaited = worker.takes_work, self._is_awaited(worker)
        return WarmHost(
            room.worker, room.instance_type, ready, room.free, room.free_slots, size, slots, awaited
        )

    def _is_awaited(self, worker: Worker) -> bool:
        ranks = Rank.BOOKED, Rank.PROMISED
        return any(self._claims.waiting_lane(worker.token, rank) for rank in ranks)

    def _let_go(self, worker: Worker, may_cancel: bool) -> None:
        if worker.record.gone_at is not None:
            return
        worker.pin_images({})
        booting = worker.state is BOOTING and worker.will_take_work and not worker.permanent
        if may_cancel and booting:
            worker.shut_down("the warm pool that it was for no longer wants it")
        # One that is shutting down stays marked, so that the pool is charged for it to the end.
        if worker.state is not SHUTDOWN:
            worker.mark_warm(False)

    # Buying and yielding

    def after_passes(self) -> float:
        if not self._active:
            return math.inf
        plan = self._passes.plan
        reviewed, self._reviewed = self._reviewed, False
        changed = self._lend(plan)
        if reviewed:
            changed |= self._obey_limits()
            # One at a time, since the next may find room on what this one has bought.
            changed |= any(self._buy_for(pool, plan) for pool in self.pools.values())
        if changed:
            self._review_at = -math.inf
            return 0.0
        wait_s = math.inf if reviewed else self._review_at - now()
        return min([wait_s, *map(self._resync, self.pools.values())])

    def _buy_for(self, pool: WarmPool, plan: PurchasePlan) -> bool:
        missing, bought = pool.target - sum(pool.slots.preferred.values()), False
        pool.obstacle = None
        if missing <= 0 or pool.misfit:
            return False
        market = self._passes.market()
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
            self._pool.buy(kind, f"to keep {pool.name} warm")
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
        return any(self._claims.leaves_room_for(lane, worker) for worker in others)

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
        cap = self._price_cap
        too_dear = cap and round(math.fsum(w.counted_price for w in staying) - cap, 9) > 0
        for worker in self._kept.values():
            if worker.state is IDLE and not worker.permanent:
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
            self._pool.list_soon()
            for token in pool.workers:
                self._kept[token].probe_soon()
        return pool.resynced_at + self._refill_s - now()
