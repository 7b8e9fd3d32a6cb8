"""The real scheduler, pool and Arvados queue on the virtual clock, with a modelled runner."""

import contextlib
import itertools

from dispatcher.drivers.protocol import Order
from dispatcher.model.container import Outcome
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.queue.arvados.client import ArvadosClient
from dispatcher.queue.arvados.poller import PollSettings
from dispatcher.queue.arvados.queue import ArvadosQueue
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.scheduler.assembly import SharedQueueScheduling
from dispatcher.simulation.link import after
from dispatcher.simulation.machine import Behaviour
from dispatcher.worker.pool import Pool
from dispatcher.worker.tags import ArvadosTags
from test.stubdriver.samples import job
from test.support.arvados_api import ROOT_TOKEN, FakeArvados, Refusal
from test.support.world import EPOCH, World

SET_ID = "the-cluster"


class ArvadosWorld(World):
    def __init__(self):
        super().__init__()
        self.api = FakeArvados()
        self._behaviours = {}
        self._setups_s = {}
        self._serials = itertools.count()
        self.cloud.prepare = self._prepare
        self.cloud.truth.on_start = self._started
        self.cloud.truth.on_end = self._ended

    def add(self, seconds, setup_s=1, crashes=False, **fields):
        uuid = self.api.add(**fields)
        self._behaviours[uuid] = Behaviour(seconds, crashes=crashes)
        self._setups_s[uuid] = setup_s
        return uuid

    def foreign_machine(self, type_name="large", **faults):
        """As another dispatcher would make it."""
        tags = {
            "InstanceSetID": SET_ID,
            "InstanceType": type_name,
            "IdleBehavior": "run",
            "InstanceSecret": f"secret{next(self._serials)}",
        }
        order = Order(self.config.types[type_name], tags, "", tags["InstanceSecret"], "")
        machine = self.do(self.cloud.launch, order)
        vars(machine).update(faults)
        return machine

    def foreign_run(self, machine, seconds, token=ROOT_TOKEN, **fields):
        uuid = self.add(seconds, **fields)
        self.api.lock(uuid, token)
        self.do(machine.start, job(f"foreign{next(self._serials)}", uuid))
        return uuid

    def state_of(self, uuid):
        return self.api.containers[uuid]["state"]

    def locks(self, uuid):
        return self.api.containers[uuid]["lock_count"]

    def ends(self, uuid):
        return [run.outcome for run in self.runs(uuid)]

    def status(self, uuid):
        return self.do(self.scheduler.status, self.queue.unfinished[uuid])

    def finish(self, within_s=3600):
        states = self.api.containers.values
        self.until(lambda: all(c["state"] in ("Complete", "Cancelled") for c in states()), within_s)
        super().finish(within_s)

    def crash(self):
        scheduling, self.scheduling = self.scheduling, None
        self.run(scheduling.stop())

    def _prepare(self, machine):
        machine.program = lambda job: self._behaviours[job.container_uuid]

    def _started(self, run):
        uuid = run.job.container_uuid
        after(self._setups_s[uuid], lambda: run.ended_at or self._update(uuid, "Running"))

    def _ended(self, run):
        states = {Outcome.EXITED: "Complete", Outcome.CANCELLED: "Cancelled"}
        uuid = run.job.container_uuid
        if run.outcome in states and self.state_of(uuid) == "Running":
            self._update(uuid, states[run.outcome])

    def _update(self, uuid, state):
        with contextlib.suppress(Refusal):
            self.api.update(uuid, state=state)

    async def _start(self):
        def clock():
            return EPOCH + self.now

        self.queue = ArvadosQueue(ArvadosClient(self.api.send, ROOT_TOKEN), PollSettings(10), clock)
        await self.queue.start()
        self.pool = Pool(
            self.config,
            drivers={DEFAULT_CLOUD: self.cloud},
            records=await SqlRecords.of_set(self._database, SET_ID),
            connect=self.cloud.connect,
            public_key="ssh-ed25519 unused",
            rng=self.rng,
            clock=clock,
        )
        self.pool.context.tag_scheme = ArvadosTags
        scheduling = SharedQueueScheduling(
            self.config, queue=self.queue, pool=self.pool, logs=self.logs
        )
        await scheduling.start()
        self.pool.context.tasks.spawn(self.queue.run())
        self.scheduling = scheduling
