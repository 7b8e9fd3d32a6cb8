"""The real scheduler, pool and queue over a modelled cloud, on the virtual clock."""

import asyncio
import random
from collections import ChainMap
from dataclasses import replace
from pathlib import Path

from dispatcher.config.load import parse_config
from dispatcher.model.container import Spec, Step
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.model.resources import Resources
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.scheduler.assembly import OwnQueueScheduling
from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.loop import InlineExecutor, VirtualLoop
from dispatcher.simulation.store import MemoryLogs
from dispatcher.worker.pool import Pool

GIB = 2**30
EPOCH = 1_800_000_000
SMALL = {"VCPUs": 1, "RAM": "4GiB", "Price": 0.1}
LARGE = {"VCPUs": 4, "RAM": "16GiB", "Price": 0.5}
CLOUD_VMS = {
    "MaxInstances": 0,
    "MaxRunningContainersPerInstance": 0,
    "ProbeInterval": "10s",
    "SyncInterval": "30s",
    "TagKeyPrefix": "",
    "TimeoutBooting": "300s",
    "TimeoutIdle": "60s",
    "TimeoutProbe": "120s",
    "TimeoutShutdown": "10s",
    "TimeoutSignal": "5s",
    "TimeoutStaleRunLock": "20s",
    "TimeoutTERM": "60s",
}


def make_config(types=None, attempts=5, dispatch=None, **cloud_vms):
    containers = {"MaxDispatchAttempts": attempts, "CloudVMs": CLOUD_VMS | cloud_vms}
    types = types or {"small": SMALL, "large": LARGE}
    body = {"Containers": containers, "InstanceTypes": types, "Dispatch": dispatch}
    return parse_config(body, Path("/nonexistent"))


def sleeper(seconds, vcpus=1, ram=GIB, gpus=0, **fields):
    resources = Resources(round(vcpus * 100), ram, 0, gpus)
    return Spec((Step(("sleep", str(seconds))),), resources, **fields)


class World:
    """Time passes only inside its methods, and every invariant is checked at each step."""

    def __init__(self, seed=0, thorough=True):
        self.thorough = thorough
        """Whether each step also checks every container and worker, which a huge queue forbids."""
        self.rng = random.Random(seed)
        self.cloud = ModelCloud(self.rng)
        self.clouds = {DEFAULT_CLOUD: self.cloud}
        self.logs = MemoryLogs()
        self.config = make_config()
        self.scheduling = None
        self._runner = asyncio.Runner(loop_factory=VirtualLoop)
        self._loop = self._runner.get_loop()
        self._loop.set_exception_handler(lambda loop, context: self._stray_errors.append(context))
        self._loop.between_steps = self._check
        self._stray_errors = []
        self._watch = None
        self._database = self.run(Database.open(None, InlineExecutor()))

    # The dispatcher

    @property
    def scheduler(self):
        """As the API sees it."""
        return self.scheduling.view

    def start(self, **settings):
        if settings:
            self.config = make_config(**settings)
        self.run(self._start())

    def crash(self):
        scheduling, self.scheduling = self.scheduling, None
        self.run(scheduling.stop())
        self.run(self.queue.close())

    def restart(self, down_s=0, **settings):
        self.crash()
        self.advance(down_s)
        self.start(**settings)

    def reconfigure(self, **settings):
        self.config = make_config(**settings)
        self.do(self.scheduling.reconfigure, self.config)

    def add_cloud(self, name, kind=ModelCloud):
        self.clouds[name] = kind(self.rng, name, self.cloud.truth)
        return self.clouds[name]

    # Time

    @property
    def now(self):
        return self._loop.time()

    def run(self, coroutine):
        return self._loop.run_until_complete(coroutine)

    def do(self, function, *arguments):
        """Call something that needs the running loop."""

        async def call():
            return function(*arguments)

        return self.run(call())

    def advance(self, seconds):
        self.run(asyncio.sleep(seconds))

    def spend(self, seconds):
        """From inside the loop: time passes and nothing else runs, as during slow work."""
        self._loop._jump_to(self.now + seconds)

    def until(self, condition, within_s=3600):
        """Stop at the first step at which `condition()` holds. Returns how long that took."""
        began, reached = self.now, self._loop.create_future()
        self._watch = lambda: reached.done() or (condition() and reached.set_result(None))
        self.run(asyncio.wait([reached], timeout=within_s))
        self._watch = None
        assert reached.done(), f"not within {within_s} s\n{self._story()}"
        return self.now - began

    def finish(self, within_s=3600):
        """The queue must empty, and then the cloud."""
        self.until(
            lambda: not (self.queue.unfinished or self.cloud.live or self.pool.views()), within_s
        )
        self.cloud.truth.check_all_returned()

    # Containers and instances

    def submit(self, seconds, **fields):
        return self.submit_all([sleeper(seconds, **fields)])[0]

    def submit_all(self, specs):
        return [container.uuid for container in self.run(self.queue.submit(specs))]

    def running(self, seconds, **fields):
        """Submit one and wait until it is known to run. Returns it and its machine."""
        uuid = self.submit(seconds, **fields)
        self.until(lambda: self.queue.unfinished[uuid].state == "Running")
        machines = ChainMap(*(cloud.machines for cloud in self.clouds.values()))
        return uuid, machines[self.runs(uuid)[-1].instance_id]

    def idle_machine(self, **fields):
        _, machine = self.running(1, **fields)
        self.until(lambda: self.state(machine) == "idle")
        return machine

    def first_machine(self):
        self.until(lambda: self.cloud.machines)
        return self.cloud.machines["vm-1"]

    def new_machines_have(self, **faults):
        self.cloud.prepare = lambda machine: vars(machine).update(faults)

    def await_call(self, machine, operation, trip):
        """Give the next such call this fate, and stop just after it is sent."""
        calls = len(machine.link.calls[operation])
        machine.link.plan(operation, trip)
        self.until(lambda: len(machine.link.calls[operation]) > calls)
        self.advance(0.001)

    def lose_instance_records(self):
        for record in self.run(self.records.live()):
            self.run(self.records.save(replace(record, gone_at=EPOCH)))

    def container(self, uuid):
        return self.run(self.queue.reader.get(uuid))

    def status(self, uuid):
        return self.do(self.scheduler.status, self.container(uuid))

    def problems(self):
        find = self.scheduler.problems
        return "\n".join(map(str, find() if self._loop.is_running() else self.do(find)))

    def bought(self):
        return [machine.order.instance_type.name for machine in self.cloud.machines.values()]

    def outcomes(self, uuid):
        return [attempt.result.outcome for attempt in self.container(uuid).attempts]

    def runs(self, uuid):
        return self.cloud.truth.runs[uuid]

    def ran_on(self, uuid):
        return [run.instance_id for run in self.runs(uuid)]

    def view(self, machine):
        views = self.pool.views() if self._loop.is_running() else self.do(self.pool.views)
        return next((view for view in views if view.instance_id == machine.id), None)

    def state(self, machine):
        view = self.view(machine)
        return view and view.state

    def set_intent(self, machine, intent):
        self.run(self.pool.set_intent(machine.id, intent))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._loop.between_steps = lambda: None
        if self.scheduling:
            self.crash()
        self.run(self._database.close())
        self._runner.close()

    async def _start(self):
        common = {"rng": self.rng, "clock": lambda: EPOCH + self.now}
        self.records = await SqlRecords.open(self._database, f"set-{self.now}")
        self.queue = await SqlQueue.open(
            self._database,
            cluster_id="local",
            max_attempts=self.config.containers.max_dispatch_attempts,
            **common,
        )
        self.pool = Pool(
            self.config,
            drivers={name: self.clouds[name] for name in self.config.clouds},
            records=self.records,
            connect=lambda target, events: self.clouds[target.cloud].connect(target, events),
            public_key="ssh-ed25519 unused",
            **common,
        )
        scheduling = OwnQueueScheduling(
            self.config, queue=self.queue, pool=self.pool, logs=self.logs
        )
        await scheduling.start()
        self.scheduling = scheduling

    def _check(self):
        assert not self._stray_errors
        self.cloud.truth.check()
        if self.scheduling:
            if self.scheduling.failure.done():
                self.scheduling.failure.result()
            if self.thorough:
                self.scheduling.check()
        if self._watch:
            self._watch()

    def _story(self):
        containers = [
            f"{c.uuid}: {c.state}, {c.open_attempt}" for c in self.queue.unfinished.values()
        ]
        workers = [str(view) for view in self.do(self.pool.views)]
        return "\n".join([*containers, *workers, f"live: {[m.id for m in self.cloud.live]}"])
