"""Holds back each container that asks for reuse, until it is known whether it must run."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Protocol

from dispatcher.model.container import Container, Original
from dispatcher.scheduler.policy.fit import Options
from dispatcher.scheduler.protocols import Feature
from dispatcher.scheduler.reuse.check import ReuseCheck
from dispatcher.scheduler.scheduler import Scheduler
from dispatcher.worker.context import Context

BATCH = 250


class ReusingQueue(Protocol):
    async def settle_reuse(self, verdicts: Sequence[tuple[Container, Original | str]]) -> None:
        """End each as reused, or note why it must run; unless it has changed since its check."""


class Reuse(Feature):
    """Checks containers as they become runnable, and before they can cause a purchase.

    The verdict is one write, and nothing else is kept, so after a crash the check is just made
    again. Each submission has a task of its own, so that a slow store delays only its own users.
    """

    def __init__(
        self, scheduler: Scheduler, queue: ReusingQueue, check: ReuseCheck, context: Context
    ) -> None:
        self._wake = scheduler.wake
        self._queue = queue
        self._check = check
        self._context = context
        self._due: dict[str, dict[str, Container]] = {}
        """By submission and uuid."""
        self._busy: set[str] = set()

    def consider(self, container: Container, options: Options | None) -> bool:
        if not container.spec.reuse:
            return False
        if options and container.awaits_reuse:
            self._due.setdefault(container.submission, {})[container.uuid] = container
            return True
        self._due.get(container.submission, {}).pop(container.uuid, None)
        return False

    def before_passes(self) -> float:
        for submission in [id_ for id_ in self._due if id_ not in self._busy]:
            due = self._due[submission]
            if batch := [due.pop(uuid) for uuid in list(islice(due, BATCH))]:
                self._busy.add(submission)
                self._context.tasks.spawn(self._settle(submission, batch))
            else:
                del self._due[submission]
        return math.inf

    async def _settle(self, submission: str, batch: Sequence[Container]) -> None:
        async def check_and_store() -> None:
            verdicts = await self._check.verdicts(batch)
            await self._queue.settle_reuse(list(zip(batch, verdicts, strict=True)))

        # Files may change while the database is away, so the check is repeated with the write.
        await self._context.until_stored(check_and_store)
        self._busy.remove(submission)
        self._wake()
