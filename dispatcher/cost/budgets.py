"""`MonthlyBudget`: keeps the tally going across restarts, and holds back users who are over it."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from dispatcher.config.schema import Config
from dispatcher.cost.billing import DAY_S, NANO, Window
from dispatcher.cost.report import date_of, open_report
from dispatcher.cost.tally import Month, Tally, Vm
from dispatcher.model.container import Attempt, Container
from dispatcher.model.errors import StorageError
from dispatcher.model.units import format_price
from dispatcher.queue.sql import rows, spending
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.queue.sql.spending import StoredSpending, UnsettledHistory
from dispatcher.worker.pool import Pool
from dispatcher.worker.timing import Alarm

COUNT_EVERY_S = 10.0
LEAST_GAP_S = 0.1
LONGEST_GAP_S = 3600.0
"""With nothing running, only in case the time of day is set."""


class BudgetStatus(NamedTuple):
    user: str
    budget: float
    spent: float | None
    """None while it is being read."""

    @property
    def exhausted(self) -> bool:
        return self.spent is not None and self.spent >= self.budget


class Budgets:
    """Counts each user's spend this month, and tells the scheduler to hold those over budget.

    The sums are stored, so a restart reads only the history since. Make it before the scheduler
    starts, and `run` it after. With no budget set, it does nothing.
    """

    def __init__(
        self,
        config: Config,
        database: Database,
        queue: SqlQueue,
        pool: Pool,
        hold_back: Callable[[str, str | None], None],
        thread: Executor,
    ) -> None:
        self._database = database
        self._queue = queue
        self._pool = pool
        self._hold_back = hold_back
        self._thread = thread
        self._clock = pool.context.clock
        self._alarm = Alarm()
        self._limits: dict[str, float] = {}
        self._tally: Tally | None = None
        self._newest = 0
        self._stored_until = 0.0
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        """Call after the scheduler's."""
        self._config = config
        users = config.dispatch.users.items()
        before = self._limits
        self._limits = {n: u.monthly_budget for n, u in users if u.monthly_budget is not None}
        for user in before.keys() - self._limits.keys():
            self._hold_back(user, None)
        self._review()
        self._alarm.ring()

    def statuses(self) -> list[BudgetStatus]:
        tally = self._tally
        return [
            BudgetStatus(user, budget, max(0, tally.spent[user]) / NANO if tally else None)
            for user, budget in self._limits.items()
        ]

    def needs_history_from(self) -> float:
        """Containers that ended later are not yet in the stored sums."""
        return self._stored_until if self._limits else math.inf

    async def run(self) -> None:
        while not self._limits:
            await self._alarm.sleep()
        while True:
            await self._track_this_month()

    async def _track_this_month(self) -> None:
        until_stored, transact = self._pool.context.until_stored, self._database.transact
        stored = await until_stored(partial(transact, spending.load))
        self._newest = await until_stored(partial(transact, rows.last_sequence))
        unfinished = dict(self._queue.unfinished)
        tally = Tally(unfinished.values(), self._vm_of, self._clock())
        unsubscribe = self._queue.subscribe(partial(self._note, tally))
        try:
            tally.spent = await until_stored(partial(self._read, stored, unfinished, tally.until))
            self._tally = tally
            storing: asyncio.Task[None] | None = None
            while self._review():
                # A slow disk must not delay the next count.
                if storing is None or storing.done():
                    storing = self._pool.context.tasks.spawn(self._store(self._sums(tally)))
                while tally.until <= (now := self._clock()) < (due_at := self._due_at(tally)):
                    await self._alarm.sleep(max(due_at - now, 0.001))
        finally:
            unsubscribe()

    async def _read(
        self, stored: StoredSpending, unfinished: Mapping[str, Container], now: float
    ) -> Counter[str]:
        month = Month.of(now)
        if stored.until >= month.end:
            stored = StoredSpending()  # The clock was wrong.
        spent = Counter(stored.by_user if stored.until >= month.start else {})
        history = UnsettledHistory(self._database, stored.unsettled, unfinished)
        window = Window(now, max(stored.until, month.start))
        async with open_report(history, self._config, "user", window, self._thread) as report:
            async for page in report.pages:
                spent.update({item.key or "": item.amount for item in page})
        return spent

    def _vm_of(self, attempt: Attempt) -> Vm | None:
        return self._pool.fleets[attempt.cloud].by_id.get(attempt.instance)

    def _note(self, tally: Tally, containers: Sequence[Container]) -> None:
        for container in containers:
            tally.note(container)
            self._newest = max(self._newest, container.sequence)
        self._alarm.ring()

    def _due_at(self, tally: Tally) -> float:
        """No later than the first budget can run out."""
        gap_s = COUNT_EVERY_S if tally.rates else LONGEST_GAP_S
        for user, rate in tally.rates.items():
            if rate and (left := self._limits.get(user, 0) * NANO - tally.spent[user]) > 0:
                gap_s = min(gap_s, max(left / rate, LEAST_GAP_S))
        return min(tally.until + gap_s, tally.month.end)

    def _review(self) -> bool:
        """False if this month's spend has yet to be read."""
        now = self._clock()
        if self._tally and self._tally.month == Month.of(now):
            self._tally.count(now)
        else:
            self._tally = None
        resumes = date_of(int(Month.of(now).end // DAY_S))
        for status in self.statuses():
            self._hold_back(status.user, _why_held(status, resumes))
        return self._tally is not None

    def _sums(self, tally: Tally) -> StoredSpending:
        unfinished = (container.sequence for container in self._queue.unfinished.values())
        return StoredSpending(
            tally.until, dict(tally.spent), spending.spans_of(unfinished, self._newest)
        )

    async def _store(self, sums: StoredSpending) -> None:
        # If it fails, a restart only has more to read.
        with suppress(StorageError):
            await self._database.transact(partial(spending.save, sums))
            self._stored_until = sums.until


def _why_held(status: BudgetStatus, resumes: str) -> str | None:
    user, budget, spent = status
    limit = f"MonthlyBudget ({format_price(budget)})"
    if spent is None:
        return f"what {user} has spent of their {limit} is being read"
    if not status.exhausted:
        return None
    until = f"until {resumes} (UTC), or " if budget else ""
    return f"{user} has spent {spent:.4f} of their {limit}: it waits {until}until that is raised"
