"""Creates one cloud's instances, and says how many more it would take."""

import asyncio
import math
import statistics
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import structlog

from dispatcher.config.sections.cloud import LOOPBACK
from dispatcher.drivers.protocol import CloudError, Instance, Order, OverQuota, Refused, Stocked
from dispatcher.model.errors import StorageError
from dispatcher.model.instance import InstanceRecord
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.problem import Problem, Trouble
from dispatcher.worker.calls import Operation
from dispatcher.worker.images import Images
from dispatcher.worker.states import BOOTING, IDLE, SHUTDOWN
from dispatcher.worker.supply import Block, Supply
from dispatcher.worker.tags import token_of
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker

if TYPE_CHECKING:
    from dispatcher.worker.fleet import Fleet

log = structlog.get_logger()
TIMER_SLACK_S = 0.001
USUAL_BOOT_S = 60.0
SHORTEST_BOOT_S = 0.1


@dataclass(frozen=True, slots=True)
class Offer:
    """What a cloud would sell just now."""

    closed: str | None
    """Why it sells nothing, whatever we give back."""
    headroom: int
    """Instances that its limits still allow."""
    limit: str
    """The limit that `headroom` runs into."""
    turns: int
    """Creates that may begin at once."""
    slots_per_instance: int
    boot_s: float
    """How long a new instance is expected to take until it is ready."""


class Buyer:
    def __init__(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        self._context = fleet.context
        self.supply = Supply(fleet.settings.initial_quota_estimate)
        self.images = Images()
        self._in_flight = 0
        self._last_errors: dict[str, str] = {}
        self._scouting: defaultdict[tuple[str, bool], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._boots_s: deque[float] = deque(maxlen=9)

    def offer(self) -> Offer:
        fleet, settings = self._fleet, self._fleet.settings
        most = settings.max_instances or sys.maxsize
        limit = f"MaxInstances ({most}) is reached"
        if (quota := self.supply.quota(now())) and quota[0] < most:
            most, limit = quota
        at_once = min(self.supply.window, settings.max_concurrent_instance_create_ops or 1000)
        wait = fleet.calls.held_for_s(Operation.CREATE) or not fleet.lister.has_listed
        return Offer(
            closed=fleet.closed,
            headroom=max(0, most - len(fleet.workers)),
            limit=limit,
            turns=0 if wait else max(0, math.floor(at_once) - self._in_flight),
            slots_per_instance=settings.max_running_containers_per_instance or sys.maxsize,
            boot_s=self.boot_s,
        )

    @property
    def boot_s(self) -> float:
        if self._boots_s:
            return max(statistics.median(self._boots_s), SHORTEST_BOOT_S)
        return SHORTEST_BOOT_S if self._fleet.settings.driver == LOOPBACK else USUAL_BOOT_S

    def booted(self, took_s: float) -> None:
        self._boots_s.append(took_s)

    def refusal(self, kind: InstanceType) -> Block | None:
        pause = self.images.pause(kind.image_id)
        if pause and (pause.until > now() or self._is_booting(kind.image_id)):
            return pause
        return self.supply.refusal(kind, now())

    def problems(self) -> list[Problem]:
        fleet = self._fleet
        images = dict.fromkeys(kind.image_id for kind in fleet.types)
        pauses = filter(None, map(self.images.pause, images))
        paused = [Problem(Trouble.BAD_IMAGE, pause.reason) for pause in pauses]
        return paused + self.supply.problems(now(), fleet.config.dispatch.cool_off_s)

    def setbacks(self) -> list[Problem]:
        """These do not fail the health check."""
        fleet = self._fleet
        images = dict.fromkeys(kind.image_id for kind in fleet.types)
        doubts = filter(None, map(self.images.doubt, images))
        doubted = [Problem(Trouble.BAD_IMAGE, doubt) for doubt in doubts]
        return (
            doubted
            + fleet.rollout.stopped()
            + self.supply.shortages(now(), fleet.config.dispatch.cool_off_s)
        )

    def boot_failed(self, worker: Worker, why: str) -> None:
        dispatch = self._fleet.config.dispatch
        image_id = worker.record.image_id
        self._fleet.rollout.boot_failed(worker, why)
        allowed = dispatch.max_boot_failures
        if pause_s := self.images.failed(image_id, why, now(), allowed, dispatch.cool_off_s):
            instance = worker.record.instance_id
            log.error(
                "image paused after failed boots", image=image_id, instance=instance, reason=why
            )
            self.supply.window = 1
            self._wake_after(pause_s)

    def make_way(self, wanted: Mapping[InstanceType, int]) -> None:
        """At a limit, give back idle workers: placement has just found them of no use."""
        workers = [w for w in self._fleet.not_at_work() if w.state is SHUTDOWN or not w.is_warm]
        spare = [w for w in workers if w.state is SHUTDOWN or (w.state is IDLE and w.takes_work)]
        spare.sort(key=lambda worker: (worker.state is IDLE, -worker.record.price))
        for kind, count in wanted.items():
            refusal = self.refusal(kind)
            scope = refusal.scope if refusal else None
            for worker in [w for w in spare if scope is None or scope(w.instance_type)][:count]:
                spare.remove(worker)
                worker.shut_down(f"it makes way for {kind.name}, which waiting containers need")

    def restock(self) -> None:
        """Keep an instance on each owned machine."""
        fleet = self._fleet
        if not fleet.owned or not isinstance(fleet.driver, Stocked) or fleet.winding_down:
            return
        stock = Counter(fleet.driver.stock())
        stock.subtract(w.instance_type.name for w in fleet.workers.values() if not fleet.misfit(w))
        for kind in fleet.types:
            for _ in range(0 if self.refusal(kind) else stock[kind.name]):
                self.buy(kind, "it is one of our own machines")

    def buy(self, instance_type: InstanceType, reason: str, secret: str = "") -> Worker:
        secret = secret or self._context.random_hex(40)
        record = InstanceRecord(
            token=token_of(secret),
            cloud=self._fleet.name,
            instance_type=instance_type.name,
            price=instance_type.price,
            created_at=self._context.clock(),
            driver=self._fleet.settings.driver,
            location=self._fleet.location,
            image_id=instance_type.image_id,
            owned=instance_type.owned,
            reason=reason,
            bought_as=None if instance_type.owned else instance_type,
        )
        worker = self._fleet.add(record, instance_type, BOOTING, reason)
        self._in_flight += 1
        self._context.tasks.spawn(self._create(worker, secret))
        return worker

    async def _create(self, worker: Worker, secret: str) -> None:
        fleet = self._fleet
        try:
            await worker.store_record()
            instance = await self._order_with_care(worker, secret)
        except (CloudError, StorageError) as error:
            self._failed(worker, error)
        else:
            if instance is None:
                fleet.withdraw(worker)
            else:
                self.supply.created(worker.instance_type, now())
                kind, reason = worker.instance_type.name, worker.record.reason
                self._last_errors.pop(kind, None)
                log.info("created", instance=instance.id, type=kind, reason=reason)
                fleet.created(worker, instance)
        self._in_flight -= 1
        fleet.listener.supply_changed()

    async def _order_with_care(self, worker: Worker, secret: str) -> Instance | None:
        """After a shortage one create finds out whether it is over, while the others wait."""
        kind = worker.instance_type
        lately = now() - 3 * self._fleet.config.dispatch.cool_off_s
        async with self._scouting[kind.provider_type, kind.preemptible]:
            if self.refusal(kind):
                return None
            if self.supply.was_sold_out(kind, lately):
                return await self._order(worker, secret)
        return await self._order(worker, secret)

    async def _order(self, worker: Worker, secret: str) -> Instance | None:
        fleet, record = self._fleet, worker.record
        await fleet.calls.turn(Operation.CREATE)
        # The cloud may have refused another create while this one waited for its turn.
        quota = self.supply.quota(now())
        over_quota = quota is not None and quota[0] < len(fleet.workers)
        if over_quota or worker.state is SHUTDOWN or self.refusal(worker.instance_type):
            return None
        tags = {**fleet.settings.resource_tags, **fleet.tags.at_create(record, secret)}
        order = Order(
            instance_type=worker.instance_type,
            tags=tags,
            token=record.token,
            secret=secret,
            public_key=self._context.public_key,
            settings=fleet.settings,
            engine=fleet.config.containers.runtime_engine,
            orphan_timeout_s=fleet.config.dispatch.orphan_timeout_s,
        )
        return await fleet.calls.make_now(Operation.CREATE, lambda: fleet.driver.create(order))

    def _is_booting(self, image_id: str) -> bool:
        return any(
            w.state is BOOTING and w.record.instance_id and w.record.image_id == image_id
            for w in self._fleet.workers.values()
        )

    def _wake_after(self, wait_s: float) -> None:
        self._context.tasks.call_later(wait_s + TIMER_SLACK_S, self._fleet.listener.supply_changed)

    def _failed(self, worker: Worker, error: CloudError | StorageError) -> None:
        fleet = self._fleet
        kind_name, cause = worker.instance_type.name, str(error)
        # At a quota, the same refusal comes after each CoolOff for as long as work waits.
        tell = log.debug if self._last_errors.get(kind_name) == cause else log.warning
        tell("create failed", cloud=fleet.name, type=kind_name, error=cause)
        self._last_errors[kind_name] = cause
        if worker.record.instance_id is not None:
            return  # A listing has shown it meanwhile.
        if isinstance(error, Refused | StorageError):
            fleet.withdraw(worker)
        else:
            fleet.lister.await_news_of(worker)
        size = sum(w.record.instance_id is not None for w in fleet.workers.values())
        cool_off_s = fleet.config.dispatch.cool_off_s
        pause_s = self.supply.failed(worker.instance_type, error, size, now(), cool_off_s)
        if isinstance(error, OverQuota) and error.scope:
            for kind in fleet.types:
                if error.scope(kind) and self.refusal(kind):
                    self.supply.note_shortage(kind, now(), cool_off_s)
        self._wake_after(pause_s)
        self._wake_after(fleet.calls.held_for_s(Operation.CREATE))
