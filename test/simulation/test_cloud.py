import asyncio
import random

import pytest

from dispatcher.drivers.protocol import CloudError, NoCapacity, OverQuota, RateLimited, Status
from dispatcher.simulation.cloud import ModelCloud
from dispatcher.simulation.link import NEVER, Trip
from dispatcher.worker.node import NodeError, Phase
from test.simulation.test_loop import run
from test.stubdriver.samples import Events, job, order, target


@pytest.fixture
def cloud():
    return ModelCloud(random.Random(0))


async def connect(cloud):
    return cloud.connect(target(await cloud.create(order())), Events())


@pytest.mark.parametrize(
    ("fault", "value", "error"),
    [
        ("quota", 1, OverQuota),
        ("sold_out", {"two"}, NoCapacity),
        ("create_gap_s", 5, RateLimited),
        ("failure_rates", {"create": 1}, CloudError),
    ],
)
def test_a_refused_create_makes_nothing(cloud, fault, value, error):
    async def main():
        await cloud.create(order())
        setattr(cloud, fault, value)
        with pytest.raises(error):
            await cloud.create(order())

    run(main())
    assert list(cloud.machines) == ["vm-1"]
    assert cloud.errors == {error: 1}


def test_a_listing_lags_and_heeds_tags_but_a_lookup_does_not(cloud):
    async def main():
        cloud.prepare = lambda machine: setattr(machine, "listing_lag_s", 10)
        instance = await cloud.create(order())
        assert await cloud.instances({"set": "ours"}) == []
        assert await cloud.lookup(instance.id) == instance
        await asyncio.sleep(10)
        assert await cloud.instances({"set": "ours"}) == [instance]
        assert await cloud.instances({"set": "theirs"}) == []
        await cloud.destroy(instance.id)
        assert (await cloud.lookup(instance.id)).status is Status.TERMINATED

    run(main())


def test_a_start_arrives_after_its_caller_gave_up(cloud):
    async def main():
        node = await connect(cloud)
        cloud.machines["vm-1"].link.plan("start", Trip(there_s=30))
        with pytest.raises(NodeError):
            await node.start(job("a1", "c1"))
        assert cloud.machines["vm-1"].running == []
        await asyncio.sleep(30)
        assert cloud.machines["vm-1"].running == ["c1"]

    run(main())


def test_a_revoked_attempt_never_starts(cloud):
    async def main():
        node = await connect(cloud)
        await node.revoke("a1")
        assert (await node.start(job("a1", "c1"))).phase is Phase.REVOKED

    run(main())
    assert not cloud.truth.runs


def test_closing_a_node_fails_its_calls_at_once(cloud):
    async def main():
        node = await connect(cloud)
        cloud.machines["vm-1"].link.plan("report", Trip(back_s=NEVER))
        loop = asyncio.get_running_loop()
        loop.call_at(1, node.close)
        with pytest.raises(NodeError):
            await node.report()
        return loop.time()

    assert run(main()) == 1
