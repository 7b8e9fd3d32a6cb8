"""The node against the stub runner, and proof that the stub is strict."""

import asyncio
import random

import pytest

from dispatcher.simulation.ground_truth import BrokenPromise
from dispatcher.simulation.link import NEVER, Trip
from dispatcher.simulation.machine import Behaviour
from dispatcher.worker.node import NodeError, Phase
from test.stubdriver.arvados import ArvadosStubCloud
from test.support.arvados_api import FakeArvados
from test.support.polling import eventually
from test.worker.arvados.support import configure, job, phases
from test.worker.ssh.helpers import PUBLIC_KEY


class Scene:
    def __init__(self, cloud, config, nodes):
        self.cloud = cloud
        self.kind = config.types["small"]
        self.machine = cloud.launch_foreign(self.kind, PUBLIC_KEY)
        endpoint, secret = cloud.endpoint(self.machine), self.machine.order.secret
        self.node, self.heard = nodes.connect(config, endpoint, secret=secret)
        self.uuid = cloud.api.add(command=["sleep", "60"])
        self.container = cloud.api.lock(self.uuid)
        self.job = job("a", self.uuid)


@pytest.fixture
async def scene(tmp_path, nodes):
    (tmp_path / "runner").write_text("a program")
    dispatch = {"StateDir": "state", "TimeoutRequest": "1s"}
    config = configure(tmp_path, {"DeployRunnerBinary": "runner"}, Dispatch=dispatch)
    async with ArvadosStubCloud(random.Random(0), FakeArvados()) as cloud:
        yield Scene(cloud, config, nodes)


@pytest.mark.parametrize(
    ("behaviour", "state", "phase"),
    [
        (Behaviour(0.01), "Complete", Phase.FINISHED),
        (Behaviour(0, crashes=True), "Locked", Phase.FINISHED),
        (Behaviour(0.01, crashes=True), "Running", Phase.FINISHED),
        (Behaviour(0.01, ending=Phase.STALE), "Running", Phase.STALE),
    ],
)
async def test_each_way_for_a_runner_to_end(scene, behaviour, state, phase):
    scene.machine.program = lambda job: behaviour
    await scene.node.boot_probe()
    await scene.node.start(scene.job)
    await eventually(lambda: scene.cloud.events[-1][0] == "exit")
    assert (scene.container["state"], await phases(scene.node)) == (state, {"a": phase})
    scene.cloud.truth.check()


async def test_a_kill_ends_an_adopted_container(scene):
    scene.cloud.run_foreign(scene.machine, scene.uuid)
    [attempt_id] = await phases(scene.node)
    await scene.node.kill(attempt_id)
    await scene.heard.result(attempt_id)
    assert scene.container["state"] == "Cancelled"


@pytest.mark.parametrize(
    ("trip", "phase", "state"),
    [(Trip(back_s=NEVER), Phase.RUNNING, "Running"), (Trip(there_s=2), Phase.REVOKED, "Locked")],
)
async def test_an_unanswered_start_is_settled_for_good(scene, trip, phase, state):
    scene.machine.link.plan("start", trip)
    with pytest.raises(NodeError, match="--detach did not end within 1s"):
        await scene.node.start(scene.job)
    assert (await scene.node.revoke("a")).phase is phase
    await asyncio.sleep(trip.there_s * 0.6)
    assert scene.container["state"] == state


async def test_two_runners_that_both_saw_locked_are_caught(scene):
    scene.cloud.setup_s = 0.01
    for machine in (scene.machine, scene.cloud.launch_foreign(scene.kind, PUBLIC_KEY)):
        scene.cloud.run_foreign(machine, scene.uuid)
    await eventually(lambda: len(scene.cloud.truth.runs[scene.uuid]) == 2)
    with pytest.raises(BrokenPromise, match="double run"):
        scene.cloud.truth.check()
