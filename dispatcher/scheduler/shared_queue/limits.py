"""What a shared queue's server and its workflows need: room to breathe, and room for children."""

import math
import sys
from collections.abc import Callable, Collection

from dispatcher.config.schema import Config
from dispatcher.queue.protocol import SharedQueue
from dispatcher.scheduler.policy.market import Allowance
from dispatcher.worker.pool import Pool
from dispatcher.worker.timing import now

COOL_OFFS_UNTIL_LIFTED = 10
LOOKS_IN_A_COOL_OFF = 20


class Limits:
    def __init__(
        self,
        queue: SharedQueue,
        pool: Pool,
        active: Callable[[], Collection[str]],
        config: Callable[[], Config],
    ) -> None:
        self._queue = queue
        self._pool = pool
        self._active = active
        self._config = config
        self._last_503_at = -math.inf
        self.containers = 0
        """How many may run at once, after a 503. 0 is no limit."""

    def review(self) -> float:
        """Follow the server's 503s. Returns how long the next review can wait."""
        last_503_at, cool_off_s = self._queue.last_503_at, self._config().dispatch.cool_off_s
        if last_503_at is not None and last_503_at > self._last_503_at:
            self._last_503_at, self.containers = last_503_at, max(1, len(self._active()) - 1)
        quiet_s = now() - self._last_503_at
        if quiet_s >= COOL_OFFS_UNTIL_LIFTED * cool_off_s:
            self.containers = 0
        elif quiet_s >= cool_off_s:
            self.containers = max(self.containers, _a_step_above(len(self._active())))
        return cool_off_s / LOOKS_IN_A_COOL_OFF if self.containers else math.inf

    def allowance(self) -> Allowance:
        active, unfinished = self._active(), self._queue.unfinished
        supervisors = sum(
            uuid in unfinished and unfinished[uuid].spec.supervisor for uuid in active
        )
        return Allowance(
            containers=(self.containers or sys.maxsize) - len(active),
            supervisors=self._most_supervisors(len(active)) - supervisors,
        )

    def _most_supervisors(self, active: int) -> int:
        """A supervisor waits for its children, so it must never hold the last of the room."""
        settings = self._config().containers.cloud_vms
        if not settings.supervisor_fraction:
            return sys.maxsize
        fleets = self._pool.fleets.values()
        room = sum(len(fleet.workers) + fleet.buyer.offer().headroom for fleet in fleets)
        if settings.initial_quota_estimate:
            room = min(room, max(settings.initial_quota_estimate, _a_step_above(active)))
        return max(1, math.floor(min(room, self.containers or room) * settings.supervisor_fraction))


def _a_step_above(count: int) -> int:
    return count * 11 // 10 + 1
