"""Compares one cloud's listings with our workers. Listings lag, so they never prove absence."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import structlog

from dispatcher.drivers.protocol import CloudError, Instance
from dispatcher.model.problem import Problem, Trouble
from dispatcher.worker.calls import Operation
from dispatcher.worker.cloud import Cloud
from dispatcher.worker.reaper import Reaper
from dispatcher.worker.states import BOOTING, SHUTDOWN
from dispatcher.worker.supply import trouble_of
from dispatcher.worker.timing import Alarm, backoff_s, now
from dispatcher.worker.worker import Worker

log = structlog.get_logger()
EAGER_INTERVAL_S = 5.0
"""Between listings while we wait for an address, or for the outcome of an unanswered create."""
USUAL_LAG_S = 60.0
"""A new instance that the cloud does not yet know of is no surprise for this long."""
FIRST_LISTING_PATIENCE_S = 5.0
"""Dearer clouds wait this long for a cheaper one to say what we already have there."""


class ListingEvents(Protocol):
    workers: dict[str, Worker]

    def listed(self, instance: Instance, began_at: float) -> None: ...
    def update(self, worker: Worker, instance: Instance | None) -> None: ...
    def withdraw(self, worker: Worker) -> None: ...
    def restock(self) -> None: ...
    def supply_changed(self) -> None: ...


class Lister:
    """Lists a cloud each SyncInterval, and tells the fleet what it shows.

    A worker that a listing leaves out is probed, or looked up by its id. A create that got no
    answer stays counted until a listing shows it, or until one made TimeoutBooting later does not.
    """

    def __init__(self, cloud: Cloud, fleet: ListingEvents, reaper: Reaper) -> None:
        self.has_listed = False
        self.listed_as_of = -math.inf
        """When the newest listing that succeeded began."""
        self._cloud = cloud
        self._fleet = fleet
        self._reaper = reaper
        self._alarm = Alarm()
        self._error: str | None = None
        self._trouble = Trouble.CLOUD_UNREACHABLE
        self._unanswered_since: dict[str, float] = {}
        """By token: creates that may have made an instance."""
        self._asking: set[str] = set()
        self._failures = 0
        self._first_is_late = False

    @property
    def outage(self) -> str | None:
        """Why nothing should be bought here: we could not find it again."""
        if self._error and (self._failures > 1 or not self.has_listed):
            return f"listing instances failed: {self._error}"
        if self._first_is_late and not self.has_listed:
            return "the cloud is slow to list its instances"
        return None

    def problems(self) -> list[Problem]:
        cause = f"listing instances failed: {self._error}"
        return [Problem(self._trouble, cause)] if self._error else []

    def review_interval(self) -> None:
        self._alarm.ring()

    def create_settled(self, worker: Worker) -> None:
        self._unanswered_since.pop(worker.token, None)

    def await_news_of(self, worker: Worker) -> None:
        """Its create call got no answer."""
        self._unanswered_since[worker.token] = now()
        self._alarm.ring()
        patience_s = min(USUAL_LAG_S, self._cloud.settings.sync_interval_s)
        self._cloud.context.tasks.call_later(patience_s, lambda: self._doubt(worker))

    async def run(self) -> None:
        self._cloud.context.tasks.call_later(FIRST_LISTING_PATIENCE_S, self._first_listing_is_late)
        while True:
            await self.list_now()
            listed_at = now()
            # The alarm only means that the interval may have changed.
            while (left_s := listed_at + self._interval_s() - now()) > 1e-6:
                await self._alarm.sleep(left_s)

    def ask_about(self, worker: Worker) -> None:
        """Look up, by id, a worker that neither answers nor is known to be listed."""
        instance_id = worker.record.instance_id
        if instance_id is not None and instance_id not in self._asking:
            self._asking.add(instance_id)
            self._cloud.context.tasks.spawn(self._look_up(worker, instance_id))

    def _first_listing_is_late(self) -> None:
        self._first_is_late = True
        self._fleet.supply_changed()

    def _doubt(self, worker: Worker) -> None:
        if worker.token in self._unanswered_since:
            worker.create_unconfirmed()

    def _interval_s(self) -> float:
        interval_s = self._cloud.settings.sync_interval_s
        if self._failures:
            return backoff_s(self._failures, 1, min(interval_s, 60))
        eager = any(self._lacks_address(worker) for worker in self._fleet.workers.values())
        return min(interval_s, EAGER_INTERVAL_S) if eager else interval_s

    def _lacks_address(self, worker: Worker) -> bool:
        if worker.token in self._unanswered_since:
            return not worker.create_in_doubt
        instance = worker.instance
        return worker.state is not SHUTDOWN and instance is not None and not instance.endpoint

    async def list_now(self) -> None:
        """Safe out of turn: a listing that this overtakes is only one that lags."""
        fleet = self._fleet
        await self._cloud.calls.turn(Operation.LIST)
        began_at = now()
        # A listing says nothing about an instance that was made after it began.
        known = [w for w in fleet.workers.values() if w.record.instance_id is not None]
        try:
            listed = await self._cloud.instances_now()
        except CloudError as error:
            if str(error) != self._error:
                log.warning("listing failed", cloud=self._cloud.name, error=str(error))
            self._error, self._trouble = str(error), trouble_of(error, Trouble.CLOUD_UNREACHABLE)
            self._failures += 1
            if self.outage:
                for token in self._unanswered_since:
                    self._doubt(fleet.workers[token])
            # Workers that we know of need not wait for the listing to recover.
            self._note_missing([w for w in known if w.instance is None])
            fleet.supply_changed()
            return
        self._compare(listed, known, began_at)

    def _compare(self, listed: Sequence[Instance], known: list[Worker], began_at: float) -> None:
        fleet = self._fleet
        for instance in listed:
            fleet.listed(instance, began_at)
        ids = {instance.id for instance in listed}
        self._note_missing([w for w in known if w.record.instance_id not in ids])
        for token, since in list(self._unanswered_since.items()):
            if began_at - since >= self._cloud.settings.timeout_booting_s:
                fleet.withdraw(fleet.workers[token])
        fleet.restock()
        self.listed_as_of = max(self.listed_as_of, began_at)
        if self._error:
            log.info("listing works again", cloud=self._cloud.name)
        if self._error or not self.has_listed:
            self.has_listed, self._error, self._failures = True, None, 0
            fleet.supply_changed()

    def _note_missing(self, workers: list[Worker]) -> None:
        for worker in workers:
            if worker.state is SHUTDOWN:
                self._reaper.hurry(worker.record.instance_id or "")
            elif worker.answers:
                worker.probe_soon()  # If it answers, it is alive.
            elif not self._is_new(worker):
                self.ask_about(worker)

    def _is_new(self, worker: Worker) -> bool:
        return worker.state is BOOTING and now() - worker.appeared_at < USUAL_LAG_S

    async def _look_up(self, worker: Worker, instance_id: str) -> None:
        with suppress(CloudError):
            instance = await self._cloud.lookup(instance_id)
            if instance is not None or not worker.answers:
                self._fleet.update(worker, instance)
        self._asking.discard(instance_id)
