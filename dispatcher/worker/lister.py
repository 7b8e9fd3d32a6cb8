"""Compares one cloud's listings with our workers. Listings lag, so they never prove absence."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

from dispatcher.drivers.protocol import CloudError, Instance
from dispatcher.model.problem import Trouble
from dispatcher.worker.calls import Operation
from dispatcher.worker.states import BOOTING, SHUTDOWN
from dispatcher.worker.supply import trouble_of
from dispatcher.worker.tags import bears
from dispatcher.worker.timing import Alarm, backoff_s, now
from dispatcher.worker.worker import Worker

if TYPE_CHECKING:
    from dispatcher.worker.fleet import Fleet

log = structlog.get_logger()
EAGER_INTERVAL_S = 5.0
"""Between listings while we wait for an address, or for news of an unanswered create."""
USUAL_LAG_S = 60.0
"""A new instance that the cloud does not yet know of is no surprise for this long."""
FIRST_LISTING_PATIENCE_S = 5.0
"""Dearer clouds wait this long for a cheaper one to say what we already have there."""


class Lister:
    def __init__(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        self.alarm = Alarm()
        self.has_listed = False
        self.listed_as_of = -math.inf
        """When the newest listing that succeeded began."""
        self.error: str | None = None
        self.trouble = Trouble.CLOUD_UNREACHABLE
        """The kind of `error`."""
        self.unanswered_since: dict[str, float] = {}
        """By token: creates that may have made an instance."""
        self._asking: set[str] = set()
        self._failures = 0
        self._first_is_late = False

    @property
    def outage(self) -> str | None:
        """Why nothing should be bought here: we could not find it again."""
        if self.error and (self._failures > 1 or not self.has_listed):
            return f"listing instances failed: {self.error}"
        if self._first_is_late and not self.has_listed:
            return "the cloud is slow to list its instances"
        return None

    def await_news_of(self, worker: Worker) -> None:
        """A create got no answer: its worker stays counted until listings settle it."""
        fleet = self._fleet
        self.unanswered_since[worker.record.token] = now()
        self.alarm.ring()
        patience_s = min(USUAL_LAG_S, fleet.settings.sync_interval_s)
        fleet.context.tasks.call_later(patience_s, lambda: self._doubt(worker))

    async def run(self) -> None:
        self._fleet.context.tasks.call_later(FIRST_LISTING_PATIENCE_S, self._lose_patience)
        while True:
            await self._list()
            listed_at = now()
            # The alarm only means that the interval may have changed.
            while (left_s := listed_at + self._interval_s() - now()) > 1e-6:
                await self.alarm.sleep(left_s)

    async def list_now(self) -> None:
        """Out of turn. If another listing is overtaken by it, that is only one that lags."""
        await self._list()

    def ask_about(self, worker: Worker) -> None:
        """Look up, by id, a worker that neither answers nor is known to be listed."""
        instance_id = worker.record.instance_id
        if instance_id is not None and instance_id not in self._asking:
            self._asking.add(instance_id)
            self._fleet.context.tasks.spawn(self._look_up(worker, instance_id))

    def _lose_patience(self) -> None:
        self._first_is_late = True
        self._fleet.listener.supply_changed()

    def _doubt(self, worker: Worker) -> None:
        if worker.record.token in self.unanswered_since:
            worker.create_in_doubt = True
            self._fleet.room_changed(worker)

    def _interval_s(self) -> float:
        interval_s = self._fleet.settings.sync_interval_s
        if self._failures:
            return backoff_s(self._failures, 1, min(interval_s, 60))
        eager = any(self._lacks_address(worker) for worker in self._fleet.workers.values())
        return min(interval_s, EAGER_INTERVAL_S) if eager else interval_s

    def _lacks_address(self, worker: Worker) -> bool:
        if worker.record.token in self.unanswered_since:
            return not worker.create_in_doubt
        instance = worker.instance
        return worker.state is not SHUTDOWN and instance is not None and not instance.endpoint

    async def _list(self) -> None:
        fleet = self._fleet
        await fleet.calls.turn(Operation.LIST)
        began_at = now()
        # A listing says nothing about an instance that was made after it began.
        known = [w for w in fleet.workers.values() if w.record.instance_id is not None]
        ownership = fleet.tags.ownership
        try:
            listed = await fleet.calls.make_now(
                Operation.LIST, lambda: fleet.driver.instances(ownership)
            )
        except CloudError as error:
            if str(error) != self.error:
                log.warning("listing failed", cloud=fleet.name, error=str(error))
            self.error, self.trouble = str(error), trouble_of(error, Trouble.CLOUD_UNREACHABLE)
            self._failures += 1
            if self.outage:
                for token in self.unanswered_since:
                    self._doubt(fleet.workers[token])
            # Workers that we know of need not wait for the listing to mend.
            self._note_missing([w for w in known if w.instance is None])
            fleet.listener.supply_changed()
            return
        self._compare([i for i in listed if bears(i.tags, ownership)], known, began_at)

    def _compare(self, listed: Sequence[Instance], known: list[Worker], began_at: float) -> None:
        fleet = self._fleet
        for instance in listed:
            fleet.listed(instance, began_at)
        ids = {instance.id for instance in listed}
        self._note_missing([w for w in known if w.record.instance_id not in ids])
        for token, since in list(self.unanswered_since.items()):
            if began_at - since >= fleet.settings.timeout_booting_s:
                fleet.withdraw(fleet.workers[token])
        fleet.buyer.restock()
        self.listed_as_of = max(self.listed_as_of, began_at)
        if self.error:
            log.info("listing works again", cloud=fleet.name)
        if self.error or not self.has_listed:
            self.has_listed, self.error, self._failures = True, None, 0
            fleet.listener.supply_changed()

    def _note_missing(self, workers: list[Worker]) -> None:
        for worker in workers:
            if worker.state is SHUTDOWN:
                self._fleet.reaper.hurry(worker)
            elif worker.answers:
                worker.probe_soon()  # If it answers, it is alive.
            elif not self._is_new(worker):
                self.ask_about(worker)

    def _is_new(self, worker: Worker) -> bool:
        return worker.state is BOOTING and now() - worker.appeared_at < USUAL_LAG_S

    async def _look_up(self, worker: Worker, instance_id: str) -> None:
        fleet = self._fleet
        with suppress(CloudError):
            instance = await fleet.calls.make(
                Operation.LOOKUP, lambda: fleet.driver.lookup(instance_id)
            )
            if instance is not None:
                fleet.update(worker, instance)
            elif not worker.answers:
                worker.taken_away("the cloud no longer knows it")
        self._asking.discard(instance_id)
