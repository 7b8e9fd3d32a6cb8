"""The loop: hears of changes to the queue and the pool, asks the policy, and acts."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from dispatcher.config.schema import Config
from dispatcher.model.container import Container, State, Stream
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.maintenance import Maintenance, Mode
from dispatcher.model.problem import Problem, Trouble
from dispatcher.model.resources import Resources
from dispatcher.queue.protocol import Queue, SharedQueue
from dispatcher.scheduler import status
from dispatcher.scheduler.attempts import Attempts
from dispatcher.scheduler.forecast import Forecast
from dispatcher.scheduler.log_collection import read_live
from dispatcher.scheduler.misfits import Misfits
from dispatcher.scheduler.passes import Passes
from dispatcher.scheduler.planned.plans import Plans
from dispatcher.scheduler.planned.seats import SEATED_IDLE_S
from dispatcher.scheduler.policy.fit import EligibleTypes, Options
from dispatcher.scheduler.policy.market import Allowance
from dispatcher.scheduler.policy.place import Placement
from dispatcher.scheduler.policy.runtimes import family_of
from dispatcher.scheduler.recovery import Recovery
from dispatcher.scheduler.resizes import Resizes
from dispatcher.scheduler.shared_queue.inheritance import Inheritance
from dispatcher.scheduler.shared_queue.limits import Limits
from dispatcher.scheduler.staging.stager import Stager
from dispatcher.scheduler.tenancy.sharing import Sharing
from dispatcher.scheduler.waits import Wait, waits
from dispatcher.scheduler.warm.warmth import Warmth
from dispatcher.storage.logs import Logs
from dispatcher.storage.protocol import Storage
from dispatcher.storage.stores import Stores
from dispatcher.worker.node import NodeError
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Run, Stage
from dispatcher.worker.states import BOOTING, SHUTDOWN
from dispatcher.worker.timing import Alarm, now
from dispatcher.worker.worker import Worker


class Scheduler:
    def __init__(
        self,
        config: Config,
        *,
        queue: Queue,
        pool: Pool,
        logs: Logs,
        storage: Storage | None = None,
    ) -> None:
        self._queue = queue
        self._pool = pool
        self._context = pool.context
        self._storage = storage or Stores(lambda: self.config, pool.context.require_lead)
        self._stager = Stager(self._storage, lambda: self.config)
        self._attempts = Attempts(queue, logs, self._stager, pool.context, self._settled)
        self._recovery = Recovery(queue, pool, logs, self._attempts, self.need)
        self.failure = pool.context.tasks.failure
        self.time_to_start_s = self._attempts.time_to_start_s
        self._alarm = Alarm()
        self._unsubscribe: Callable[[], None] = lambda: None
        self._misfits = Misfits(queue, pool.context)
        self._forecast = Forecast()
        self._inheritance: Inheritance | None = None
        self._limits: Limits | None = None
        if isinstance(queue, SharedQueue):
            self._inheritance = Inheritance(
                queue, pool, self._attempts, self.need, lambda: self.config
            )
            self._limits = Limits(queue, pool, self._active, lambda: self.config)
        allowance = self._limits.allowance if self._limits else Allowance
        policy = self._forecast.policy(config)
        self.sharing = Sharing(config)
        self._resizes = Resizes(queue, pool.context, self.need, self.sharing.quota, self._resized)
        self.warmth = Warmth(pool, self._alarm.ring)
        self._passes = Passes(
            pool, self._forecast, policy, self._begin, allowance, self.sharing, self.warmth
        )
        self.config = config
        self.maintenance = pool.context.records.maintenance
        self._menu = EligibleTypes(config, list(config.types.values()), frozenset())
        self._seats = self._passes.seats
        self.plans = Plans(
            queue,
            pool,
            self._passes,
            self.sharing,
            standstill=lambda: self.standstill,
            menu=lambda: self._menu,
            reconsider=self._settled,
            wake=self._alarm.ring,
        )

    async def start(self, history: Iterable[Container] = ()) -> None:
        """`history` has finished containers to learn runtimes from, oldest first."""
        self._forecast.recall(history)
        attempts = (container.open_attempt for container in self._queue.unfinished.values())
        await self._pool.load(self, busy={attempt.instance for attempt in attempts if attempt})
        for container in self._queue.unfinished.values():
            if attempt := container.open_attempt:
                run = self._pool.expect(container.uuid, attempt, self.need(container))
                self._attempts.resume(run, container, attempt)
                self._resizes.resume(run, container)
                self.sharing.found(run, container.owner)
                age_s = max(0.0, self._context.clock() - attempt.locked_at)
                self._forecast.started(run, family_of(container.spec), age_s)
        self._unsubscribe = self._queue.subscribe(self._queue_changed)
        self.plans.recall()
        self.types_changed()
        self._pool.start()
        if self._inheritance:
            self._inheritance.start()
        self._recovery.start(self.types_changed)
        self._context.tasks.spawn(self._loop())

    async def stop(self) -> None:
        unsubscribe, self._unsubscribe = self._unsubscribe, lambda: None
        unsubscribe()
        await self._pool.stop()
        self._storage.close()

    def reconfigure(self, config: Config) -> None:
        self.config = config
        self.sharing.reconfigure(config)
        self._pool.reconfigure(config)
        self.types_changed()

    def hold(self, user: str, reason: str | None) -> None:
        """Start and buy nothing for this user, whose containers give this reason. None ends it."""
        if self.sharing.hold(user, reason):
            self._passes.try_all_rooms = True
            self._alarm.ring()

    async def set_mode(self, mode: Mode, reason: str = "") -> None:
        """Pause, drain or resume everything. Until a resume, it keeps its start and its reason."""
        before, at = self.maintenance, self._context.clock()
        wanted = Maintenance(mode, reason or before.reason, before.since or at)
        if mode is Mode.RUNNING:
            wanted = Maintenance()
        await self._context.records.save_maintenance(wanted)
        before, self.maintenance = self.maintenance, wanted
        if wanted.mode is before.mode:
            return
        self._passes.try_all_rooms = True
        self.types_changed()
        for worker in list(self._pool.workers()):
            worker.revise_idle_time()
            unused = worker.state is BOOTING and worker.will_take_work and not worker.record.owned
            if unused and mode is Mode.DRAINING:
                worker.shut_down("the dispatcher is draining")

    # News

    def types_changed(self) -> None:
        types = [kind for fleet in self._pool.fleets.values() for kind in fleet.cloud.types]
        self._menu = EligibleTypes(self.config, types, self._dry_types())
        self.warmth.configure(self.config, self._menu)
        if why := self.maintenance.status:
            self.warmth.stand_down(why)
        self._passes.start_over(self._forecast.policy(self.config))
        for container in self._queue.unfinished.values():
            self._consider(container, fitted_before=True)
        self._alarm.ring()

    def room_changed(self, worker: Worker) -> None:
        self._passes.changed_rooms[worker] = None
        self._alarm.ring()

    def supply_changed(self) -> None:
        self._alarm.ring()

    def run_ended(self, run: Run) -> None:
        self._forecast.ended(run)
        self._passes.try_all_rooms |= self.sharing.ended(run)

    def emptied(self, worker: Worker) -> None:
        self._forecast.emptied(worker)

    def gone(self, worker: Worker) -> None:
        self._forecast.gone(worker)

    def idle_time_s(self, worker: Worker) -> float:
        if self.maintenance.mode is Mode.DRAINING:
            return 0.0
        if worker.record.token in self._seats.by_worker and self.maintenance.mode is Mode.RUNNING:
            return SEATED_IDLE_S
        staying = (w for w in self._pool.workers() if w is not worker and w.state is not SHUTDOWN)
        return self._forecast.idle_time_s(worker, self.config, is_the_last=not any(staying))

    def found_unknown_attempt(self, run: Run) -> None:
        (self._inheritance or self._recovery).receive(run)
        self._passes.backlog.discard(run.container_uuid)
        if container := self._queue.unfinished.get(run.container_uuid):
            self._seats.discard(container)

    def has_orphans(self) -> bool:
        return bool(self._orphans)

    def _queue_changed(self, containers: Sequence[Container]) -> None:
        for container in containers:
            self._passes.try_all_rooms |= self.sharing.changed(container, self._passes.backlog)
            self._consider(container, fitted_before=False)
        self._alarm.ring()

    def _resized(self, run: Run, owner: str) -> None:
        self.sharing.count(run, owner)
        self._passes.try_all_rooms = True

    def _settled(self, uuid: str) -> None:
        if container := self._queue.unfinished.get(uuid):
            self._consider(container, fitted_before=True)
            self._alarm.ring()

    def _consider(self, container: Container, fitted_before: bool) -> None:
        uuid = container.uuid
        self._passes.backlog.discard(uuid)
        if container.planned_on:
            self._seats.discard(container)
        if self._inheritance:
            self._inheritance.note(container)
        if run := self._attempts.by_container.get(uuid):
            self.sharing.count(run, container.owner)
            if container.cancel_reason is not None or container.state.final:
                run.kill()
            return
        if self._recovery.holding:
            return
        shape = self._menu.shape(container)
        types = self._menu.eligible(shape)
        if container.state is State.QUEUED and not types:
            self._misfits.note(container, self._menu.explain_misfit(shape), fitted_before)
            return
        self._misfits.discard(uuid)
        if container.runnable and uuid not in self._attempts.strangers:
            self._enqueue(container, self._menu.options(shape))

    def _enqueue(self, container: Container, options: Options) -> None:
        if container.planned_on and self._seats.add(container, options):
            return
        passes, family = self._passes, family_of(container.spec)
        instead = self._menu.on_demand_instead(options)
        if instead and passes.policy.avoids_spot(
            family, options.worthwhile[0], instead.worthwhile[0], now()
        ):
            options = instead
        entry = container.sequence, container.uuid
        priority, aging_offset = container.spec.priority, self.sharing.aging_offset(container)
        opened = passes.backlog.add(
            entry, priority, family, options, now(), container.owner, aging_offset
        )
        passes.try_all_rooms |= opened

    # Passes

    async def _loop(self) -> None:
        sleep_s = math.inf
        while True:
            await self._alarm.sleep(sleep_s)
            if self._dry_types() != self._menu.out_of_capacity:
                self.types_changed()
            review_in_s = self._limits.review() if self._limits else math.inf
            sleep_s = review_in_s
            if self.maintenance.mode is Mode.RUNNING:
                sleep_s = min(sleep_s, self.plans.advance(), self._passes.run())

    def _begin(self, placement: Placement, worker: Worker) -> None:
        container, lane = self._queue.unfinished[placement.uuid], placement.lane
        self.sharing.assign(worker, container.owner)
        spec, reason = self.warmth.pinned(container.spec), placement.reason
        self._attempts.begin(
            container, spec, worker, lane.shape.need, self.config, reason, placement.cores
        )
        run = self._attempts.by_container[container.uuid]
        self._forecast.started(run, lane.family)
        self.sharing.placed(run, container.owner)

    @property
    def _orphans(self) -> Collection[str]:
        return self._inheritance.orphans if self._inheritance else ()

    def _active(self) -> set[str]:
        """The containers that have a runner, or may have."""
        runs = self._attempts.by_container.items()
        return {*self._orphans, *(uuid for uuid, run in runs if run.stage is not Stage.OVER)}

    def _dry_types(self) -> frozenset[str]:
        wait_s = self.config.dispatch.spot.max_wait_s
        short = (n for f in self._pool.fleets.values() for n in f.buyer.supply.short_for(wait_s))
        return frozenset(
            n for n in short if n in self.config.types and self.config.types[n].preemptible
        )

    # What the API asks

    @property
    def standstill(self) -> str | None:
        """Why nothing at all starts, if that is so."""
        return self._recovery.status if self._recovery.holding else self.maintenance.status

    @property
    def max_concurrent(self) -> int:
        """The limit on containers that a 503 has set. 0 is none."""
        return self._limits.containers if self._limits else 0

    def need(self, container: Container) -> Resources:
        return self._menu.shape(container).need

    def eligible(self, container: Container) -> Sequence[InstanceType]:
        return self._menu.eligible(self._menu.shape(container))

    def misfit(self, container: Container) -> str | None:
        shape = self._menu.shape(container)
        return None if self._menu.eligible(shape) else self._menu.explain_misfit(shape)

    def status(self, container: Container) -> str:
        uuid = container.uuid
        if container.state.final:
            return ""
        run = self._attempts.by_container.get(uuid)
        if self._recovery.holding and (run.stage is Stage.OVER if run else container.runnable):
            return self._recovery.status
        if run:
            return status.on_a_worker(container, run)
        if self._inheritance and uuid in self._orphans:
            return self._inheritance.status(uuid)
        if uuid in self._attempts.strangers:
            return "waiting for an earlier attempt to end"
        if (why := self.maintenance.status) and container.runnable and self.eligible(container):
            return why
        if uuid in self._passes.backlog:
            lane, ahead = self._passes.backlog.position(uuid)
            return status.in_the_backlog(self._passes.plan.prospects.get(lane), ahead)
        if container in self._seats:
            return "waiting for the instance that its strategy chose to be ready"
        if misfit := self._misfits.status(uuid):
            return misfit
        if container.state is State.QUEUED and not container.runnable:
            return status.not_runnable(container)
        return "about to be placed" if self.eligible(container) else "it fits no instance type"

    def waiting_counts(self) -> tuple[int, int]:
        """Containers that wait for a boot, and those that a limit keeps us from buying for."""
        for_boot, at_limit = sum(len(seat.waiting) for seat in self._seats.by_worker.values()), 0
        for lane, prospect in self._passes.plan.prospects.items():
            covered = min(prospect.covered, len(lane.entries))
            for_boot += covered
            at_limit += len(lane.entries) - covered if prospect.at_limit else 0
        return for_boot, at_limit

    def waits(self) -> Iterator[Wait]:
        return waits(self._passes)

    @property
    def has_misfits(self) -> bool:
        return bool(self._misfits)

    def problems(self) -> list[Problem]:
        short = [Problem(Trouble.WARM_POOL_SHORT, cause) for cause in self.warmth.problems()]
        return self._pool.problems() + short

    async def resize(self, container: Container, wanted: Resources, bind: bool) -> None:
        run = self.run_of(container.uuid)
        await self._resizes.resize(run, container, wanted, bind, self._passes.unplanned_room)

    def run_of(self, uuid: str) -> Run | None:
        return self._attempts.by_container.get(uuid)

    async def read_live_log(self, attempt_id: str, stream: Stream, offset: int) -> bytes:
        run = self._attempts.by_id.get(attempt_id)
        if run is None or run.stage not in (Stage.RUNNING, Stage.OVER) or not run.worker.answers:
            return b""
        try:
            return await read_live(run, stream, offset, self.config.dispatch.max_log_bytes)
        except NodeError:
            return b""

    def check(self) -> None:
        self._pool.check()
        for uuid, container in self._queue.unfinished.items():
            run = self._attempts.by_container.get(uuid)
            if attempt := container.open_attempt:
                assert run and run.attempt_id == attempt.id, f"nobody follows {container}"
            assert not (run and uuid in self._passes.backlog), (
                f"placed, yet still waiting: {container}"
            )
            if container.runnable and self.eligible(container) and not self._recovery.holding:
                known = run or uuid in self._passes.backlog or uuid in self._attempts.strangers
                assert known or container in self._seats, f"runnable, yet overlooked: {container}"
