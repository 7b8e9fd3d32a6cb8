"""The workers of one cloud. Each cloud has its own limits, listings and troubles."""

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import structlog

from dispatcher.config.schema import Config
from dispatcher.config.sections.cloud import LOOPBACK, CloudSettings
from dispatcher.drivers.protocol import CloudError, Driver, Instance, Status, Stocked
from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.problem import Problem, Trouble
from dispatcher.worker.buyer import Buyer
from dispatcher.worker.calls import Calls, Operation
from dispatcher.worker.context import Context
from dispatcher.worker.lister import Lister
from dispatcher.worker.reaper import Reaper
from dispatcher.worker.rollout import Rollout, hardware_of, type_of
from dispatcher.worker.run import Run
from dispatcher.worker.sizes import Sizes, with_ram
from dispatcher.worker.states import BOOTING, SHUTDOWN, UNKNOWN, WorkerState
from dispatcher.worker.tags import bears
from dispatcher.worker.timing import Pace, backoff_s, now
from dispatcher.worker.worker import Worker

log = structlog.get_logger()


class Listener(Protocol):
    """The pool's news for the scheduler."""

    def room_changed(self, worker: Worker) -> None: ...

    def supply_changed(self) -> None:
        """A cloud may sell what it would not before, or an expected worker will not come."""

    def types_changed(self) -> None:
        """A measurement has corrected a type."""

    def run_ended(self, run: Run) -> None: ...

    def emptied(self, worker: Worker) -> None: ...

    def gone(self, worker: Worker) -> None: ...

    def idle_time_s(self, worker: Worker) -> float:
        """How long to keep this idle worker."""

    def found_stranger(self, run: Run) -> None:
        """A node has an attempt that the queue does not know as open."""

    def has_orphans(self) -> bool:
        """Whether containers may be running on instances that have not said so yet."""


class Fleet:
    def __init__(
        self,
        name: str,
        config: Config,
        driver: Driver,
        context: Context,
        listener: Listener,
        announce: Callable[[Worker, bool], None],
    ) -> None:
        self.name = name
        self.config = config
        self.settings: CloudSettings = config.clouds[name]
        self.driver = driver
        self.owned = isinstance(driver, Stocked)
        self.location: dict[str, str] = {}
        self.context = context
        self.listener = listener
        self.announce = announce
        self.tags = context.tag_scheme(
            self.settings.tag_key_prefix, context.records.instance_set_id
        )
        self.workers: dict[str, Worker] = {}
        """By token, pending creates included."""
        self.by_id: dict[str, Worker] = {}
        self.spot_by_type: Counter[str] = Counter()
        self._serials = itertools.count()
        self._maybe_not_at_work: set[Worker] = set()
        self.winding_down = False
        self.probe_pace = Pace()
        self.calls = Calls(lambda: self.settings, context.stats, context.require_lead)
        self.sizes = Sizes()
        self.buyer = Buyer(self)
        self.lister = Lister(self)
        self.reaper = Reaper(self)
        self.rollout = Rollout(self)
        self.misfit = self.rollout.misfit
        self.reap = self.reaper.reap
        self._retagging: set[str] = set()
        self._gave_up_at = -math.inf
        self._mostly_silent_at = -math.inf

    @property
    def closed(self) -> str | None:
        if self.winding_down:
            return "the dispatcher is giving back its instances"
        if self.owned and self.lister.has_listed:
            return f"no machine of {self.name} has room"
        return self.lister.outage

    @property
    def types(self) -> list[InstanceType]:
        return [self.sizes.corrected(t) for t in self.config.types.values() if t.cloud == self.name]

    def not_at_work(self) -> list[Worker]:
        """Oldest first. In a big fleet they are few, and a plan need look at no others."""
        self._maybe_not_at_work = {w for w in self._maybe_not_at_work if not w.at_work}
        return sorted(self._maybe_not_at_work, key=lambda worker: worker.serial)

    async def instances(self) -> list[Instance]:
        """A fresh listing of what bears our tag. It changes no worker."""
        ownership = self.tags.ownership
        listed = await self.calls.make(Operation.LIST, partial(self.driver.instances, ownership))
        return [instance for instance in listed if bears(instance.tags, ownership)]

    async def lookup(self, instance_id: str) -> Instance | None:
        return await self.calls.make(Operation.LOOKUP, partial(self.driver.lookup, instance_id))

    def start(self) -> None:
        for worker in list(self.workers.values()):
            if worker.record.instance_id is None:
                self.lister.await_news_of(worker)
            else:
                worker.start_probing()
            if worker.record.shutdown_reason is not None:
                worker.shut_down(worker.record.shutdown_reason)
        self.context.tasks.spawn(self.lister.run())
        self.rollout.begin()

    def reconfigure(self, config: Config) -> None:
        self.config, self.settings = config, config.clouds[self.name]
        self.lister.alarm.ring()
        for worker in list(self.workers.values()):
            if worker.record.owned and not self.misfit(worker):
                # It never leaves, so no new worker would bring the new size.
                kind = config.types[worker.instance_type.name]
                worker.instance_type = with_ram(kind, worker.measured_ram_bytes)
            worker.idle_timer.revise()
            worker.review()
        self.rollout.begin()

    def problems(self) -> list[Problem]:
        found = self.buyer.problems()
        if self.lister.error:
            cause = f"listing instances failed: {self.lister.error}"
            found.append(Problem(self.lister.trouble, cause))
        for name, error in self.reaper.errors.items():
            cause = f"destroying {name} failed: {error}"
            found.append(Problem(Trouble.DESTROY_FAILED, cause, instance=name))
        for worker in self.workers.values():
            # Nothing replaces an owned machine, so its trouble is the admin's to mend.
            if (
                worker.record.owned
                and worker.record.intent is Intent.RUN
                and worker.prober.failures
            ):
                name = worker.record.instance_id or ""
                cause = f"{name} does not answer: {worker.problem}"
                found.append(Problem(Trouble.INSTANCE_UNREACHABLE, cause, instance=name))
        if self._mostly_silent():
            cause = "most instances do not answer: check our own network"
            found.append(Problem(Trouble.FLEET_UNREACHABLE, cause))
        return [replace(problem, cloud=self.name) for problem in found]

    # Who belongs

    def add(
        self, record: InstanceRecord, instance_type: InstanceType, state: WorkerState, reason: str
    ) -> Worker:
        worker = Worker(self, next(self._serials), record, instance_type, state, reason)
        self.workers[record.token] = worker
        self._maybe_not_at_work.add(worker)
        self.spot_by_type[instance_type.name] += instance_type.preemptible
        if record.instance_id is not None:
            self.by_id[record.instance_id] = worker
        self.announce(worker, False)
        return worker

    def add_unknown(self, record: InstanceRecord, reason: str) -> Worker:
        kind = type_of(record, self.config.types.get(record.instance_type))
        return self.add(record, kind, UNKNOWN, reason)

    def created(self, worker: Worker, instance: Instance) -> None:
        # A listing may have shown it before the create call returned, and is then the newer news.
        if worker.record.instance_id is None:
            self._bind(worker, instance.id)
            self.update(worker, instance)
            self.lister.alarm.ring()

    def listed(self, instance: Instance, began_at: float) -> None:
        worker = self.by_id.get(instance.id)
        if worker is None:
            if self.reaper.haunts(instance.id, began_at):
                return
            worker = self.workers.get(self.tags.token(instance.tags))
            if worker is None or worker.record.instance_id is not None:
                worker = self._discover(instance)
            self._bind(worker, instance.id)
        self.update(worker, instance)
        # Tags may be read back out of date, so after first sight they are repaired, not believed.
        if not bears(instance.tags, self.tags.changeable(worker.record)):
            self.retag(worker)

    def update(self, worker: Worker, instance: Instance) -> None:
        if instance.status is Status.ALIVE:
            if self.context.takes_turns and worker.inherited and worker.instance is None:
                worker.set_intent(self.tags.intent(instance.tags), "its tag says so")
            worker.seen(instance)
            if instance.price is not None:
                worker.reprice(instance.price)
            return
        fault = f": {instance.fault}" if instance.fault else ""
        worker.taken_away(f"the cloud shows it {instance.status}{fault}")

    def withdraw(self, worker: Worker) -> None:
        """Drop a create that made no instance."""
        if worker.record.instance_id is None:
            self.lister.unanswered_since.pop(worker.record.token, None)
            self.remove(worker)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.record.token]
        self._maybe_not_at_work.discard(worker)
        self.spot_by_type[worker.instance_type.name] -= worker.instance_type.preemptible
        if worker.record.instance_id is not None:
            del self.by_id[worker.record.instance_id]
            self.context.stats.disappeared_by_state[worker.state_when_lost] += 1
        worker.vanish()
        self.announce(worker, True)
        if worker.record.instance_id is not None:
            self.listener.gone(worker)
            self.buyer.supply.released(worker.instance_type)
            self.buyer.restock()
            self.rollout.room_freed()
        self.listener.supply_changed()

    def _discover(self, instance: Instance) -> Worker:
        token = self.tags.token(instance.tags)
        type_name = self.tags.instance_type(instance.tags)
        known_type = self.config.types.get(type_name)
        record = InstanceRecord(
            token=token if token and token not in self.workers else instance.id,
            cloud=self.name,
            instance_type=type_name,
            price=known_type.price if known_type else 0.0,
            created_at=self.context.clock(),
            intent=self.tags.intent(instance.tags),
            driver=self.settings.driver,
            location=self.location,
            owned=self.owned,
        )
        log.info("found an instance with our tag", instance=instance.id)
        return self.add_unknown(record, "the cloud lists it with our tag")

    def _bind(self, worker: Worker, instance_id: str) -> None:
        self.lister.unanswered_since.pop(worker.record.token, None)
        worker.change_record(instance_id=instance_id)
        self.by_id[instance_id] = worker
        self.announce(worker, False)
        if worker.state is SHUTDOWN:
            self.reap(worker)
        elif self.winding_down:
            worker.shut_down("the dispatcher is giving back its instances")

    # What workers ask

    def room_changed(self, worker: Worker) -> None:
        if self.workers.get(worker.record.token) is worker:
            self._maybe_not_at_work.add(worker)
        self.listener.room_changed(worker)

    def became_ready(self, worker: Worker, ram_bytes: int | None) -> None:
        # A loopback instance has the size that its type claims.
        if ram_bytes is not None and self.settings.driver != LOOPBACK:
            worker.measured_ram_bytes = ram_bytes
            kind = self.config.types.get(worker.instance_type.name, worker.instance_type)
            if not self.misfit(worker) and hardware_of(kind) == hardware_of(worker.instance_type):
                worker.instance_type = with_ram(kind, ram_bytes)
                if self.sizes.measured(kind, ram_bytes):
                    log.info("RAM measured", type=kind.name, usable_bytes=ram_bytes)
                    self.listener.types_changed()
        self.buyer.images.booted(worker.record.image_id)

    def fell_silent(self, worker: Worker) -> None:
        """It may have been taken from us: ask now, rather than wait for TimeoutProbe."""
        if worker.prober.answered_at is not None:
            self.lister.ask_about(worker)

    def may_give_up_on(self, worker: Worker) -> bool:
        """When most nodes are silent the fault may be ours, so busy ones go slowly."""
        if not worker.may_be_busy:
            return True
        if self._mostly_silent():
            self._mostly_silent_at = now()
        # The caution outlasts the majority: when our network returns, the first answers must not
        # condemn the nodes whose doomed probes are still in flight.
        if now() - min(self._mostly_silent_at, self._gave_up_at) < self.settings.timeout_probe_s:
            return False
        self._gave_up_at = now()
        return True

    def _mostly_silent(self) -> bool:
        booted = [w for w in self.workers.values() if w.state not in (BOOTING, SHUTDOWN)]
        booted = [w for w in booted if w.state is not UNKNOWN or w.may_be_busy]
        return 2 * sum(w.prober.failures > 0 for w in booted) > len(booted)

    def retag(self, worker: Worker) -> None:
        instance_id = worker.record.instance_id
        if instance_id is not None and instance_id not in self._retagging:
            self._retagging.add(instance_id)
            self.context.tasks.spawn(self._retag(worker, instance_id))

    async def _retag(self, worker: Worker, instance_id: str) -> None:
        failures = 0
        written = None
        while worker.state is not SHUTDOWN and written != self.tags.changeable(worker.record):
            tags = self.tags.changeable(worker.record)
            try:
                call = partial(self.driver.set_tags, instance_id, tags)
                await self.calls.make(Operation.SET_TAGS, call)
                written = tags
            except CloudError as error:
                failures += 1
                log.warning("setting tags failed", instance=instance_id, error=str(error))
                await asyncio.sleep(backoff_s(failures, 1, 300))
        self._retagging.discard(instance_id)
