"""Replays a workload through the production scheduler, pool and queue, on the virtual clock."""

import asyncio
import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dispatcher.config.schema import Config
from dispatcher.config.sections.cloud import STATIC
from dispatcher.drivers.registry import setup_of
from dispatcher.drivers.static.parameters import read_parameters
from dispatcher.model.container import ADMIN, Container, Outcome, Spec, Step
from dispatcher.model.errors import InvalidInput
from dispatcher.model.files import Checkpoint
from dispatcher.model.instance import InstanceRecord
from dispatcher.model.instance_type import InstanceType
from dispatcher.model.maintenance import Maintenance
from dispatcher.model.resources import Resources
from dispatcher.model.units import format_duration
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.scheduler.assembly import OwnQueueScheduling
from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.ground_truth import CommandRun, GroundTruth
from dispatcher.simulation.link import after, now
from dispatcher.simulation.loop import InlineExecutor, VirtualLoop
from dispatcher.simulation.machine import Behaviour, Machine
from dispatcher.simulation.store import MemoryLogs
from dispatcher.worker.node import Job
from dispatcher.worker.pool import Pool

SPOT_NOTICE_S = 120.0
STALL_S = 86400.0
"""If nothing runs or changes for this long after the last submit, nothing ever will."""


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    name: str
    submit_s: float
    runtime_s: float
    resources: Resources
    after: tuple[str, ...] = ()
    """Ids of tasks that come earlier in the workload."""
    preemptible: bool = False
    priority: int = 1
    user: str = ""
    family: str = ""


@dataclass(frozen=True, slots=True)
class Saving:
    """How tasks checkpoint. One stands still during a save or a restore, and gets no notice."""

    every_s: float
    """The work between two saves."""
    save_s: float
    restore_s: float

    def duration_s(self, runtime_s: float, saves: int) -> float:
        """Of an attempt that resumes after so many saves, and runs to the end."""
        left_s = max(0.0, runtime_s - saves * self.every_s)
        further = max(0, math.ceil(left_s / self.every_s) - 1)
        return self.time_to_s(0, saves) + left_s + further * self.save_s

    def time_to_s(self, further: int, saves: int) -> float:
        """From the start of such an attempt until it has completed `further` saves."""
        return self.restore_s * bool(saves) + further * (self.every_s + self.save_s)

    def completed(self, lasted_s: float, saves: int) -> int:
        """The saves that such an attempt completes, if it is cut off after this long."""
        return int(max(0.0, lasted_s - self.time_to_s(0, saves)) // (self.every_s + self.save_s))


@dataclass(frozen=True, slots=True)
class Lease:
    instance: str
    instance_type: InstanceType
    created_s: float
    destroyed_s: float


@dataclass(frozen=True, slots=True)
class Execution:
    task: str
    instance: str
    start_s: float
    end_s: float
    outcome: Outcome
    kept_s: float = 0.0
    """If it was cut off: how long it had run when its last save was complete."""


@dataclass(frozen=True, slots=True)
class Schedule:
    leases: list[Lease]
    executions: list[Execution]
    """Preempted ones too."""
    not_run: dict[str, str]
    """By task: why."""


def replay(
    tasks: Sequence[Task],
    config: Config,
    *,
    boot_s: float,
    spot_life_s: float = math.inf,
    saving: Saving | None = None,
    seed: int = 0,
    on_finished: Callable[[int], None] = lambda count: None,
) -> Schedule:
    """`tasks` are in order of submission. `spot_life_s` is the mean time to a preemption."""
    for cloud in config.clouds.values():
        if cloud.driver != STATIC and boot_s >= cloud.timeout_booting_s:
            raise InvalidInput(
                f"a boot of {format_duration(boot_s)} is not below TimeoutBooting "
                f"({format_duration(cloud.timeout_booting_s)}), so no instance would take work"
            )
    hosts = {
        name: Counter(m.instance_type.name for m in read_parameters(setup_of(config, name))[0])
        for name, cloud in config.clouds.items()
        if cloud.driver == STATIC
    }
    model = _Replay(
        _for_replay(config, hosts), hosts, boot_s, spot_life_s, saving, seed, on_finished
    )
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(model.run(tasks))


def _for_replay(config: Config, hosts: Mapping[str, Counter[str]]) -> Config:
    # Nothing fails unheard here. With no polling, a replay's time grows with its tasks alone.
    changes = {"probe_interval_s": math.inf, "sync_interval_s": math.inf, "driver": "simulated"}
    clouds = {name: cloud.model_copy(update=changes) for name, cloud in config.clouds.items()}
    types = {n: t for n, t in config.types.items() if not t.owned or hosts[t.cloud][n]}
    return config.model_copy(update={"clouds": clouds, "types": types})


class _StaticHosts(ModelCloud):
    hosts: Mapping[str, int]

    def stock(self) -> Mapping[str, int]:
        return self.hosts


class _NoRecords:
    """A replay never restarts, so nothing would read them."""

    instance_set_id = "replay"
    maintenance = Maintenance()

    async def live(self) -> Sequence[InstanceRecord]:
        return ()

    async def find(self, instance_id: str) -> InstanceRecord | None:
        return None

    async def save(self, record: InstanceRecord) -> None:
        return

    async def save_maintenance(self, maintenance: Maintenance) -> None:
        return


class _Replay:
    """Submits each task at its time, and waits until the queue and then the cloud are empty.

    Calls take no time and never fail. Only boots take time, and only preemptions interrupt work.
    """

    def __init__(
        self,
        config: Config,
        hosts: Mapping[str, Counter[str]],
        boot_s: float,
        spot_life_s: float,
        saving: Saving | None,
        seed: int,
        on_finished: Callable[[int], None],
    ) -> None:
        self._on_finished = on_finished
        self._changed_at = 0.0
        self._config = config
        self._boot_s = boot_s
        self._spot_life_s = spot_life_s
        self._saving = saving
        self._saves: Counter[str] = Counter()
        """By container."""
        self._kept_s: dict[str, float] = {}
        """By attempt."""
        self._rng = random.Random(seed)
        self._truth = GroundTruth()
        self._truth.on_end = self._count_saves
        self._clouds = {name: self._cloud(name, hosts.get(name)) for name in config.clouds}
        self._uuids: dict[str, str] = {}
        self._runtimes_s: dict[str, float] = {}
        """By container. Only the machines read it, so the scheduler cannot know a runtime early."""
        self._endings: dict[str, str] = {}

    def _cloud(self, name: str, hosts: Counter[str] | None) -> ModelCloud:
        prefix = name if len(self._config.clouds) > 1 else "vm"
        cloud = (ModelCloud if hosts is None else _StaticHosts)(self._rng, prefix, self._truth)
        if isinstance(cloud, _StaticHosts):
            cloud.hosts = hosts or {}
        cloud.link.latency_s = (0, 0)
        cloud.node_timeout_s = math.inf
        cloud.prepare = self._prepare
        return cloud

    def _prepare(self, machine: Machine) -> None:
        machine.boot_s = 0 if machine.order.instance_type.owned else self._boot_s
        machine.answers_when_booted = True
        machine.program = self._behaviour
        machine.link.latency_s = (0, 0)
        if machine.order.instance_type.preemptible and self._spot_life_s < math.inf:
            life_s = self._boot_s + self._rng.expovariate(1 / self._spot_life_s)
            after(life_s, lambda: machine.preempt(SPOT_NOTICE_S))

    def _behaviour(self, job: Job) -> Behaviour:
        runtime_s = self._runtimes_s[job.container_uuid]
        if not (saving := self._saving):
            return Behaviour(runtime_s)
        saves = self._saves[job.container_uuid]
        return Behaviour(
            saving.duration_s(runtime_s, saves), advances_after_s=saving.time_to_s(1, saves)
        )

    def _count_saves(self, run: CommandRun) -> None:
        if self._saving and run.outcome is not Outcome.EXITED:
            saves = self._saves[run.job.container_uuid]
            if further := self._saving.completed(now() - run.started_at, saves):
                self._kept_s[run.job.attempt_id] = self._saving.time_to_s(further, saves)
                self._saves[run.job.container_uuid] += further

    async def run(self, tasks: Sequence[Task]) -> Schedule:
        config = self._config
        database = await Database.open(None, InlineExecutor())
        queue = await SqlQueue.open(
            database,
            cluster_id=config.cluster_id,
            max_attempts=config.containers.max_dispatch_attempts,
            clock=now,
            rng=self._rng,
        )
        pool = Pool(
            config,
            drivers=self._clouds,
            records=_NoRecords(),
            connect=lambda target, events: self._clouds[target.cloud].connect(target, events),
            public_key="",
            rng=self._rng,
            clock=now,
        )
        scheduling = OwnQueueScheduling(
            config, queue=queue, pool=pool, logs=MemoryLogs(), moves_files=False
        )
        await scheduling.start()
        work = asyncio.create_task(self._submit_and_wait(tasks, queue, pool, scheduling))
        try:
            done, _ = await asyncio.wait([work, scheduling.failure], return_when="FIRST_COMPLETED")
            for finished in done:
                finished.result()
        finally:
            work.cancel()
            await scheduling.stop()
            await queue.close()
            await database.close()
        self._truth.check()
        return self._schedule()

    async def _submit_and_wait(
        self, tasks: Sequence[Task], queue: SqlQueue, pool: Pool, scheduling: OwnQueueScheduling
    ) -> None:
        changed = asyncio.Event()

        def note(containers: Sequence[Container]) -> None:
            for container in containers:
                if container.state.final and container.outcome is not Outcome.EXITED:
                    self._endings[container.uuid] = f"{container.outcome}: {container.message}"
            self._changed_at = now()
            self._on_finished(max(0, len(self._uuids) - len(queue.unfinished)))
            if not queue.unfinished:
                changed.set()

        queue.subscribe(note)
        for submit_s, group in itertools.groupby(tasks, lambda task: task.submit_s):
            await asyncio.sleep(submit_s - now())
            for wave in self._waves(list(group)):
                for owner, run in itertools.groupby(wave, self._owner):
                    own = list(run)
                    stored = await queue.submit([self._spec(task) for task in own], owner=owner)
                    for task, container in zip(own, stored, strict=True):
                        self._uuids[task.id] = container.uuid
                        self._runtimes_s[container.uuid] = task.runtime_s
        while queue.unfinished and not self._stalled():
            changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), STALL_S)
        for container in list(queue.unfinished.values()):
            self._endings[container.uuid] = f"never started: {scheduling.view.status(container)}"
        pool.watch(lambda *_: changed.set())
        while not queue.unfinished and any(not w.record.owned for w in pool.workers()):
            changed.clear()
            await changed.wait()

    def _owner(self, task: Task) -> str:
        return task.user if task.user and self._config.dispatch.users else ADMIN

    def _stalled(self) -> bool:
        return now() >= self._changed_at + STALL_S + self._boot_s and not any(
            machine.running for cloud in self._clouds.values() for machine in cloud.live
        )

    @staticmethod
    def _waves(tasks: list[Task]) -> list[list[Task]]:
        """Names repeat, so parents are named by uuid, and go in an earlier request."""
        depths: dict[str, int] = {}
        waves: list[list[Task]] = []
        for task in tasks:
            depth = depths[task.id] = 1 + max((depths.get(p, -1) for p in task.after), default=-1)
            waves += [[]] if depth == len(waves) else []
            waves[depth].append(task)
        return waves

    def _spec(self, task: Task) -> Spec:
        return Spec(
            steps=(Step(("task",)),),
            resources=task.resources,
            name=task.name,
            family=task.family,
            priority=task.priority,
            preemptible=task.preemptible,
            checkpoint=Checkpoint("checkpoint", self._saving.every_s) if self._saving else None,
            after=tuple(self._uuids[parent] for parent in task.after),
        )

    def _schedule(self) -> Schedule:
        leases = [
            Lease(m.id, m.order.instance_type, m.created_at, m.terminated_at or now())
            for cloud in self._clouds.values()
            for m in cloud.machines.values()
        ]
        executions = [
            Execution(
                task,
                run.instance_id,
                run.started_at,
                run.ended_at,
                run.outcome,
                self._kept_s.get(run.job.attempt_id, 0.0),
            )
            for task, uuid in self._uuids.items()
            for run in self._truth.runs[uuid]
            if run.ended_at is not None and run.outcome is not None
        ]
        ids = {uuid: task for task, uuid in self._uuids.items()}
        not_run = {
            task: re.sub(r"[\w-]+", lambda word: ids.get(word[0], word[0]), self._endings[uuid])
            for task, uuid in self._uuids.items()
            if uuid in self._endings
        }
        return Schedule(leases, executions, not_run)
