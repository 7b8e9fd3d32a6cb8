"""The dispatcher as a process: the production parts, which can be killed between any two steps."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dispatcher.config.schema import Config
from dispatcher.cost.budgets import Budgets
from dispatcher.model.container import Container
from dispatcher.model.errors import StorageError
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.scheduler.assembly import OwnQueueScheduling
from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.faults.disk import Disk
from dispatcher.simulation.faults.history import Fault, History
from dispatcher.simulation.faults.scenario import TIME_OF_DAY_AT_0
from dispatcher.simulation.link import after, now
from dispatcher.simulation.loop import InlineExecutor
from dispatcher.simulation.store import ModelStore
from dispatcher.worker.pool import Pool
from dispatcher.worker.views import Move, WorkerView


@dataclass(frozen=True, slots=True)
class Parts:
    queue: SqlQueue
    pool: Pool
    scheduling: OwnQueueScheduling
    budgets: Budgets


class Process:
    """Starts the production parts over the modelled disk and clouds, and kills them at any step.

    The modelled world runs on timers alone, so every task on the loop is the dispatcher's, and a
    kill cancels them all.
    """

    def __init__(
        self,
        config: Config,
        clouds: Mapping[str, ModelCloud],
        disk: Disk,
        store: ModelStore,
        rng: random.Random,
        history: History,
    ) -> None:
        self.config = config
        self.alive = False
        self.parts: Parts | None = None
        """Set once it has started."""
        self.on_change: Callable[[Container], None] = lambda container: None
        self._clouds = clouds
        self._disk = disk
        self._store = store
        self._storage = store.connect()
        self._rng = rng
        self._history = history
        self._scheduling: OwnQueueScheduling | None = None
        self._tasks: dict[asyncio.Future[Any], None] = {}
        self._last_moves: dict[str, Move] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.set_task_factory(self._new_task)

    def start(self) -> None:
        if not self.alive:
            self.alive = True
            self._storage = self._store.connect()
            self._history.note("the dispatcher starts")
            self.spawn(self._start())

    def crash(self) -> None:
        """Kill it, and start it again after a while."""
        if self.alive:
            self._history.fault(Fault.CRASH if self.parts else Fault.CRASH_AT_START)
            self.kill()
            after(self._rng.choice([0.01, 1, 1, 10, 100]), self.start)

    def kill(self) -> None:
        """Like `kill -9`: its tasks do unwind, but by then they can reach nothing."""
        scheduling, self._scheduling = self._scheduling, None
        self.alive, self.parts = False, None
        self._disk.lose_power()
        self._storage.close()
        for task in list(self._tasks):
            task.cancel()
        if scheduling:
            asyncio.Task(scheduling.stop(), loop=self._loop)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._loop.create_task(work).add_done_callback(lambda t: t.cancelled() or t.result())

    def _new_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        task = asyncio.Task(work, loop=loop, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        if not self.alive:
            task.cancel()
        return task

    async def _start(self) -> None:
        try:
            self.parts = await self._assemble()
        except StorageError:
            if not self._history.fired[Fault.DISK_FULL]:
                raise
            self._history.note("the dispatcher cannot start on a full disk")
            self.kill()
            after(10, self.start)

    async def _assemble(self) -> Parts:
        config, database = self.config, self._disk.database
        records = await SqlRecords.open(database, f"set-{now()}")
        queue = await SqlQueue.open(
            database,
            cluster_id="local",
            max_attempts=config.containers.max_dispatch_attempts,
            clock=_time_of_day,
            rng=self._rng,
        )
        pool = Pool(
            config,
            drivers=self._clouds,
            records=records,
            connect=lambda target, events: self._clouds[target.cloud].connect(target, events),
            public_key="ssh-ed25519 unused",
            clock=_time_of_day,
            rng=self._rng,
        )
        queue.subscribe(self._containers_changed)
        pool.watch(self._worker_changed)
        self._scheduling = scheduling = OwnQueueScheduling(
            config, queue=queue, pool=pool, logs=self._disk.logs, storage=self._storage
        )
        scheduling.failure.add_done_callback(lambda failure: failure.result())
        budgets = Budgets(
            config, database, queue, pool, scheduling.sharing.hold_back, InlineExecutor()
        )
        await scheduling.start()
        pool.context.tasks.spawn(budgets.run())
        return Parts(queue, pool, scheduling, budgets)

    def _containers_changed(self, containers: Sequence[Container]) -> None:
        for container in containers:
            attempt = container.open_attempt
            detail = f"as {attempt.id} on {attempt.instance}" if attempt else container.outcome
            self._history.note(f"{container.uuid} is stored {container.state} {detail or ''}")
            self.on_change(container)

    def _worker_changed(self, view: WorkerView, gone: bool) -> None:
        name, move = view.instance_id, view.history[-1]
        if name and gone:
            self._history.note(f"{name} is taken for gone")
        elif name and self._last_moves.get(name) is not move:
            self._last_moves[name] = move
            self._history.note(f"{name} is {move.state}: {move.reason}")


def _time_of_day() -> float:
    return TIME_OF_DAY_AT_0 + now()
