"""The stub's checks can fail: here the test plays a careless dispatcher, over real SSH."""

import random

import asyncssh
import pytest

from dispatcher.config.load import parse_config
from dispatcher.model.container import Outcome, Stream
from dispatcher.simulation.ground_truth import BrokenPromise
from dispatcher.simulation.machine import Behaviour
from dispatcher.worker.node import NodeError
from dispatcher.worker.ssh.connector import SshConnector
from test.stubdriver.cloud import StubCloud
from test.stubdriver.samples import Events, job, order, target
from test.stubdriver.server import BOOT_PROBE


@pytest.fixture
async def cloud():
    async with StubCloud(random.Random(0)) as cloud:
        yield cloud


@pytest.fixture
def events():
    return Events()


@pytest.fixture
async def new_node(cloud, events, tmp_path):
    key = asyncssh.generate_private_key("ssh-ed25519")
    config = parse_config({"Containers": {"CloudVMs": {"BootProbeCommand": BOOT_PROBE}}}, tmp_path)
    nodes = []

    async def new_node():
        instance = await cloud.create(order(key.export_public_key().decode()))
        nodes.append(SshConnector(key, lambda: config)(target(instance), events))
        await nodes[-1].boot_probe()
        return nodes[-1]

    yield new_node
    for node in nodes:
        node.close()


async def test_a_careful_dispatcher_passes(cloud, new_node, events):
    node = await new_node()
    cloud.machines["vm-1"].program = lambda job: Behaviour(0, exit_code=3, stdout=b"\xff\n")
    for attempt_id in ("a1", "a2"):
        await node.start(job(attempt_id, "c1", vcpus=2))
        result = (await events.exits.get()).result
        assert (result.outcome, result.exit_code) == (Outcome.EXITED, 3)
        assert await node.read_log(attempt_id, Stream.STDOUT, 0) == b"\xff\n"
        await node.forget(attempt_id)
    assert not (await node.report()).attempts
    await cloud.destroy("vm-1")
    await cloud.lookup("vm-1")
    cloud.truth.check_all_returned()


async def test_a_double_run_fails(cloud, new_node):
    await (await new_node()).start(job("a1", "c1"))
    cloud.truth.check()
    await (await new_node()).start(job("a2", "c1"))
    with pytest.raises(BrokenPromise, match=r"double run of c1: a1 on vm-1 .* a2 on vm-2"):
        cloud.truth.check()


async def test_an_overfilled_vm_fails(cloud, new_node):
    node = await new_node()
    await node.start(job("a1", "c1", vcpus=2))
    cloud.truth.check()
    await node.start(job("a2", "c2"))
    with pytest.raises(BrokenPromise, match="overfilled vm-1"):
        cloud.truth.check()


async def test_a_vm_that_is_only_stopped_is_a_leak(cloud, new_node):
    await new_node()
    cloud.machines["vm-1"].stop()
    with pytest.raises(BrokenPromise, match="leaked vm-1"):
        cloud.truth.check_all_returned()


async def test_faults_reach_the_client(cloud, new_node):
    with_runner, without_runner = await new_node(), await new_node()
    cloud.machines["vm-1"].broken = "disk on fire"
    cloud.machines["vm-2"].has_runner = False
    assert (await with_runner.report()).broken == "disk on fire"
    with pytest.raises(NodeError, match="command not found"):
        await without_runner.report()
