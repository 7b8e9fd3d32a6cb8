"""Shuts a worker down once it has been idle for as long as the scheduler wants to keep it."""

import asyncio
from typing import TYPE_CHECKING

from dispatcher.model.maintenance import Mode
from dispatcher.model.units import format_duration
from dispatcher.worker.states import IDLE
from dispatcher.worker.timing import now

if TYPE_CHECKING:
    from dispatcher.worker.worker import Worker


class IdleTimer:
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._since = now()
        self._timer: asyncio.TimerHandle | None = None

    def restart(self) -> None:
        self._since = now()
        self.revise()

    def revise(self) -> None:
        """Ask again how long it may stay. The time that it has been idle still counts."""
        worker = self._worker
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if worker.state is IDLE and not (worker.record.owned or worker.is_warm):
            left_s = self._since + worker.fleet.listener.idle_time_s(worker) - now()
            self._timer = worker.context.tasks.call_later(left_s, self._time_is_up)

    def _time_is_up(self) -> None:
        worker = self._worker
        idle_s = now() - self._since
        # Others may have gone meanwhile, which is a reason to stay longer.
        if idle_s < worker.fleet.listener.idle_time_s(worker) - 1e-3:
            self.revise()
        elif worker.context.records.maintenance.mode is Mode.DRAINING:
            worker.shut_down("the dispatcher is draining")
        else:
            worker.shut_down(f"idle for {format_duration(round(idle_s, 1))}")
