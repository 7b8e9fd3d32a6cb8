"""One look at the whole dispatcher, which all who ask at about the same time share."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from dispatcher.api.core import Core
from dispatcher.api.monitoring.census import Census, Stance
from dispatcher.api.status import problems
from dispatcher.api.status.pulls import FailedPulls
from dispatcher.api.status.waiting import all_waits
from dispatcher.cost.budgets import Standing
from dispatcher.model.problem import Problem, Trouble
from dispatcher.model.resources import Resources
from dispatcher.scheduler.waits import Wait
from dispatcher.worker.timing import now

REST_PER_SURVEY = 100
"""A survey is kept for this many times as long as it took, so it costs 1% of the loop."""
OLDEST_S = 5.0


@dataclass(frozen=True, slots=True)
class Survey:
    running: Counter[str]
    """By owner, as is `used`."""
    used: dict[str, Resources]
    waits: list[Wait]
    workers: Counter[str]
    """By state."""
    price_per_hour: float
    problems: list[Problem]
    """The gravest first."""


class Surveyor:
    def __init__(self, core: Core, census: Census, standings: Callable[[], list[Standing]]) -> None:
        self.reload_errors: list[str] = []
        """Why the last reload was refused, if it was."""
        self._core = core
        self._census = census
        self._standings = standings
        self._pulls = FailedPulls(core.queue)
        self._last: Survey | None = None
        self._good_until = -math.inf
        self._one_at_a_time = asyncio.Lock()

    async def survey(self) -> Survey:
        async with self._one_at_a_time:
            if self._last is None or now() >= self._good_until:
                directory = self._core.config().dispatch.state_dir
                of_disk = await asyncio.to_thread(problems.of_disk, directory)
                began_at = now()
                self._last = self.look(of_disk)
                self._good_until = now() + min(REST_PER_SURVEY * (now() - began_at), OLDEST_S)
            return self._last

    def look(self, of_disk: list[Problem]) -> Survey:
        pool, waits = self._core.pool, all_waits(self._core.scheduler, self._census)
        running: Counter[str] = Counter()
        used: defaultdict[str, Resources] = defaultdict(Resources)
        for group in self._census.all:
            if group.stance is Stance.RUNNING:
                owner = group.example.owner
                running[owner] += group.size
                used[owner] = used[owner].plus(group.example.spec.resources, group.size)
        workers = Counter(worker.state.value for worker in pool.workers())
        price = math.fsum(w.record.price for w in pool.workers() if not w.record.owned)
        found = [
            *self._core.failures(),
            *of_disk,
            *problems.of_clouds(pool),
            *problems.of_workers(pool),
            *problems.of_budgets(self._standings()),
            *problems.of_misfits(waits),
            *self._pulls.problems(),
        ]
        if paused := self._core.scheduler.maintenance.status:
            found.append(Problem(Trouble.PAUSED, paused))
        if self.reload_errors:
            cause = f"the old config stays in force: {'; '.join(self.reload_errors)}"
            found.append(Problem(Trouble.RELOAD_REFUSED, cause))
        gravity = {kind: rank for rank, kind in enumerate(Trouble)}
        ordered = sorted(dict.fromkeys(found), key=lambda problem: gravity[problem.kind])
        return Survey(running, dict(used), waits, workers, price, ordered)


SURVEYOR = web.AppKey("surveyor", Surveyor)
