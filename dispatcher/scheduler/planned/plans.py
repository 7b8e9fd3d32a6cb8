"""Sees a strategy's plan through: holds its room, buys what it lacks, and lands its containers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from dispatcher.model.container import Container, Spec
from dispatcher.model.errors import Conflict
from dispatcher.model.plan import CONTAINERS_MAX, Ask
from dispatcher.queue.protocol import Queue
from dispatcher.scheduler.passes import Passes
from dispatcher.scheduler.planned.capacity import Capacity, capacity_of
from dispatcher.scheduler.planned.seats import Purchase, Seat, line_up
from dispatcher.scheduler.policy.backlog import Backlog
from dispatcher.scheduler.policy.fit import EligibleTypes
from dispatcher.scheduler.policy.market import Market
from dispatcher.scheduler.tenancy.sharing import Sharing
from dispatcher.worker.pool import Pool
from dispatcher.worker.run import Stage
from dispatcher.worker.tags import token_of
from dispatcher.worker.timing import now
from dispatcher.worker.worker import Worker


class Plans:
    def __init__(
        self,
        queue: Queue,
        pool: Pool,
        passes: Passes,
        sharing: Sharing,
        standstill: Callable[[], str | None],
        menu: Callable[[], EligibleTypes],
        reconsider: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        self._queue = queue
        self._pool = pool
        self._passes = passes
        self._seats = passes.seats
        self._sharing = sharing
        self._standstill = standstill
        self._menu = menu
        self._reconsider = reconsider
        self._wake = wake

    def recall(self) -> None:
        """Take up the plans that an earlier dispatcher accepted."""
        for container in self._queue.unfinished.values():
            if container.planned_on and not container.attempts:
                self._seats.open(container.planned_on)

    def capacity(self, spec: Spec, owner: str) -> Capacity:
        if why := self._standstill():
            raise Conflict(f"0 would fit: {why}")
        sample, menu = _sample(spec, owner), self._menu()
        if not menu.eligible(shape := menu.shape(sample)):
            raise Conflict(f"0 would fit: {menu.explain_misfit(shape)}")
        lane = line_up(Backlog(), sample, menu.options(shape))
        rooms, market = self._passes.unclaimed(lane)
        present = {worker: self._copies_on(worker, sample) for worker in rooms}
        wanted = self._passes.plan
        spoken_for = market.offers if wanted.priced_out else {t.cloud for t in wanted.crowded_out}
        return capacity_of(lane, rooms, present, market, spoken_for)

    @contextmanager
    def promising(self, spec: Spec, owner: str, ask: Ask) -> Iterator[Callable[[], list[str]]]:
        """Yields what makes the plan, and gives each copy's worker. Store them before leaving.

        Room is held from that call on. What no stored container then has is free again.
        """
        undo: list[Callable[[], object]] = []

        def plan() -> list[str]:
            capacity = self.capacity(spec, owner)
            shares, tokens = capacity.plan(ask), list[str]()
            if sum(share.copies for share in shares) > CONTAINERS_MAX:
                raise Conflict(f"the plan has more than the limit of {CONTAINERS_MAX:,} containers")
            for kind, worker, copies in shares:
                if worker:
                    seat = self._seats.open(token := worker.record.token)
                else:
                    secret = self._pool.context.random_hex(40)
                    patience_s = self._pool.fleets[kind.cloud].cloud.settings.timeout_booting_s
                    seat = self._seats.open(token := token_of(secret))
                    seat.purchase = Purchase(kind, secret, now() + patience_s)
                seat.promised[capacity.lane] = _sample(spec, owner), copies
                undo.append(partial(seat.promised.pop, capacity.lane))
                tokens += [token] * copies
            return tokens

        try:
            yield plan
        finally:
            for step in undo:
                step()
            self._wake()

    def advance(self) -> float:
        """Goes before each pass. Returns how long the next call can wait."""
        if not self._seats.by_worker:
            return math.inf
        workers = {worker.record.token: worker for worker in self._pool.workers()}
        market, wait_s = self._passes.whole_market(), math.inf
        for token, seat in list(self._seats.by_worker.items()):
            worker = workers.get(token)
            if worker and worker.takes_work:
                self._passes.land(seat.waiting, worker)
            if seat.promised:
                continue
            if (purchase := seat.purchase) and seat.waiting and self._may_buy(seat, market):
                if market.offers[purchase.kind.cloud].turns > 0:
                    self._buy(seat, purchase)
                    market = market.after_buying(purchase.kind)
                wait_s = min(wait_s, purchase.due_at - now() if seat.purchase else math.inf)
            elif not (worker and worker.will_take_work and seat.waiting):
                self._close(token, worker)
        return wait_s

    def _may_buy(self, seat: Seat, market: Market) -> bool:
        assert seat.purchase
        allowed = all(market.allowance.left(lane) for lane in seat.waiting.lanes())
        return allowed and market.sells(seat.purchase.kind) and now() < seat.purchase.due_at - 1e-6

    def _buy(self, seat: Seat, purchase: Purchase) -> None:
        kind, first = purchase.kind, self._queue.unfinished[seat.uuids()[0]]
        reason = f"for the plan of submission {first.submission}"
        worker = self._pool.fleets[kind.cloud].buyer.buy(kind, reason, purchase.secret)
        self._sharing.assign(worker, first.owner)
        seat.purchase = None

    def _close(self, token: str, worker: Worker | None) -> None:
        """Whatever could not start there joins the queue like any other container."""
        seat = self._seats.by_worker.pop(token)
        if worker:
            worker.revise_idle_time()
        for uuid in seat.uuids():
            self._reconsider(uuid)
        self._passes.try_all_rooms = True

    def _copies_on(self, worker: Worker, sample: Container) -> int:
        uuids = [r.container_uuid for r in worker.runs.values() if r.stage is not Stage.OVER]
        seat = self._seats.by_worker.get(worker.record.token) or Seat()
        there = [(self._queue.unfinished.get(uuid), 1) for uuid in uuids + seat.uuids()]
        return sum(
            count
            for container, count in (*there, *seat.promised.values())
            if container and _application(container) == _application(sample)
        )


def _sample(spec: Spec, owner: str) -> Container:
    return Container("", 0, spec, 0, "", owner)


def _application(container: Container) -> tuple[str, str]:
    return container.owner, container.spec.name or container.spec.steps[0].command[0]
