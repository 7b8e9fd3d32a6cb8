"""Arvados's crunch-run on one modelled machine: its lock files, and its calls to the API."""

import asyncio
import hmac
import itertools
import json
from dataclasses import dataclass

from dispatcher.drivers.protocol import Status
from dispatcher.model.container import Outcome, Spec, Step
from dispatcher.model.resources import CENTI, Resources
from dispatcher.worker.node import Job, Phase
from test.support.arvados_api import ROOT_TOKEN, Refusal

TICK_S = 0.003
ENV = {"ARVADOS_API_HOST", "ARVADOS_API_TOKEN", "InstanceType", "GatewayAddress"}


@dataclass
class Lock:
    task: asyncio.Task | None = None
    signalled: bool = False
    stale: bool = False


class StubRunner:
    def __init__(self, machine, cloud):
        self.locks = {}
        self._machine = machine
        self._cloud = cloud
        self._serials = itertools.count()

    def check_config(self, uuid, stdin):
        config = json.loads(stdin)
        env = config["Env"]
        kind = self._machine.order.instance_type
        gateway_secret = hmac.new(ROOT_TOKEN.encode(), uuid.encode(), "sha256").hexdigest()
        sound = (
            config.keys() == {"Env", "KeepBuffers", "EC2SpotCheck", "Cluster"}
            and env.keys() - {"ARVADOS_API_HOST_INSECURE"} == ENV | {"GatewayAuthSecret"}
            and env["ARVADOS_API_TOKEN"] == ROOT_TOKEN
            and env["GatewayAuthSecret"] == gateway_secret
            and json.loads(env["InstanceType"])["ProviderType"] == kind.provider_type
        )
        self._cloud.truth.require(sound, f"a wrong config for {uuid}: {config}")

    def detach(self, uuid):
        """False if the lock is taken."""
        if uuid in self.locks:
            return False
        lock = self.locks[uuid] = Lock()
        lock.task = asyncio.create_task(self._live(uuid, lock))
        self._note("start", uuid)
        return True

    def list(self):
        lines = [f"{uuid} stale" if lock.stale else uuid for uuid, lock in self.locks.items()]
        return lines + ["broken"] * bool(self._machine.broken)

    def kill(self, uuid):
        self.locks[uuid].signalled = True
        self._note("kill", uuid)

    def close(self):
        for lock in self.locks.values():
            lock.task.cancel()

    async def _live(self, uuid, lock):
        try:
            await self._run(uuid, lock)
        except Refusal:
            pass  # The container has changed meanwhile, and the real one gives up too.
        except Exception as error:
            self._cloud.truth.require(False, f"the stub runner failed: {error!r}")
        if not lock.stale:
            del self.locks[uuid]
        self._note("exit", uuid)

    async def _run(self, uuid, lock):
        """Like the real one it looks for Locked only once, so two of them can both run."""
        machine = self._machine
        container = dict(await self._update(uuid))
        if container["state"] != "Locked":
            return
        job = self._job(container)
        behaviour = machine.program(job)
        await asyncio.sleep(self._cloud.setup_s)
        if behaviour.crashes and not behaviour.runtime_s:
            return
        if lock.signalled:
            await self._update(uuid, state="Queued")
            return
        await self._update(uuid, state="Running")
        program, machine.program = machine.program, lambda job: behaviour
        status = machine.start(job)
        machine.program = program
        while status.phase is Phase.RUNNING and machine.status is Status.ALIVE:
            if lock.signalled:
                machine.kill(job.attempt_id)
            await asyncio.sleep(TICK_S)
            status = machine.revoke(job.attempt_id)
        lock.stale = status.phase is Phase.STALE
        outcome = status.result and status.result.outcome
        if outcome is Outcome.EXITED:
            await self._update(uuid, state="Complete", exit_code=status.result.exit_code)
        elif outcome in (Outcome.CANCELLED, Outcome.PREEMPTED):
            await self._update(uuid, state="Cancelled")

    async def _update(self, uuid, **changes):
        while not self._machine.answers:
            if self._machine.status is not Status.ALIVE:
                raise Refusal(0, "the machine is gone")
            await asyncio.sleep(TICK_S)
        return self._cloud.api.update(uuid, **changes)

    def _job(self, container):
        wanted = container["runtime_constraints"]
        step = Step(tuple(container.get("command", ("sleep", "0"))))
        spec = Spec((step,), Resources(wanted["vcpus"] * CENTI, wanted["ram"]))
        run_id = f"{self._machine.id}-{next(self._serials)}"
        return Job(run_id, container["lock_count"], container["uuid"], spec, "docker", 0)

    def _note(self, what, uuid):
        self._cloud.events.append((what, uuid, self._machine.id))
