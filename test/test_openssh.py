"""Queue, scheduler and pool, with OpenSSH servers for instances and the real runner on them."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from dispatcher.config.load import parse_config
from dispatcher.drivers.protocol import Instance
from dispatcher.model.container import Outcome, Spec, State, Step, Stream
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.model.resources import Resources
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.queue.sql.queue import SqlQueue
from dispatcher.scheduler.assembly import OwnQueueScheduling
from dispatcher.storage.logs import FileLogs
from dispatcher.worker.pool import Pool
from dispatcher.worker.ssh.connector import SshConnector
from test.support.polling import eventually
from test.support.sshd import Sshd
from test.worker.ssh.helpers import KEY, PUBLIC_KEY

pytestmark = pytest.mark.real


class SshdCloud:
    """Like a real cloud, it knows no host keys: an instance must show its secret."""

    def __init__(self, directory):
        self.directory = directory
        self.hosts = {}
        self.live = {}
        self.forged_secret = None

    async def create(self, order):
        name = f"vm-{len(self.hosts)}"
        sshd = self.hosts[name] = Sshd(self.directory / name, order.public_key)
        sshd.secret_path.write_text(self.forged_secret or order.secret)
        await sshd.start()
        endpoint = sshd.endpoint(secret_path=str(sshd.secret_path))
        self.live[name] = Instance(name, order.instance_type.provider_type, order.tags, endpoint)
        return self.live[name]

    async def instances(self, tags):
        return [vm for vm in self.live.values() if tags.items() <= vm.tags.items()]

    async def lookup(self, instance_id):
        return self.live.get(instance_id)

    async def set_tags(self, instance_id, tags):
        if vm := self.live.get(instance_id):
            self.live[instance_id] = replace(vm, tags={**vm.tags, **tags})

    async def destroy(self, instance_id):
        await self.hosts[instance_id].destroy()
        self.live.pop(instance_id, None)


@pytest.fixture
async def cloud(tmp_path):
    cloud = SshdCloud(tmp_path)
    yield cloud
    for name in cloud.hosts:
        await cloud.destroy(name)


@asynccontextmanager
async def dispatcher(cloud):
    settings = {
        "MaxInstances": 2,
        "TimeoutIdle": "300ms",
        "ProbeInterval": "200ms",
        "SyncInterval": "200ms",
    }
    data = {
        "Containers": {"RuntimeEngine": "process", "CloudVMs": settings},
        "InstanceTypes": {"small": {"VCPUs": 2, "RAM": "4GiB", "Price": "0.1"}},
    }
    config = parse_config(data, cloud.directory)
    sources = {"rng": random.Random(), "clock": time.time}
    with ThreadPoolExecutor(1) as executor:
        database = await Database.open(cloud.directory / "queue.db", executor)
        queue = await SqlQueue.open(database, cluster_id="local", max_attempts=3, **sources)
        logs = FileLogs(cloud.directory / "logs", executor)
        pool = Pool(
            config,
            drivers={DEFAULT_CLOUD: cloud},
            records=await SqlRecords.open(database, "set"),
            connect=SshConnector(KEY, lambda: config),
            public_key=PUBLIC_KEY,
            **sources,
        )
        scheduling = OwnQueueScheduling(config, queue=queue, pool=pool, logs=logs)
        await scheduling.start()
        try:
            yield queue, pool, logs
            scheduling.check()
        finally:
            if scheduling.failure.done():
                scheduling.failure.result()
            await scheduling.stop()
            await queue.close()
            await database.close()


def script(text, *args, **fields):
    return Spec((Step(("sh", "-c", text, *map(str, args))),), Resources(100, 2**28), **fields)


async def reaches(queue, container, state):
    async with asyncio.timeout(60):
        while (container := await queue.reader.get(container.uuid)).state is not state:
            assert not container.state.final, container
            await asyncio.sleep(0.02)
    return container


async def test_containers_run_once_and_their_instances_are_given_back(cloud, tmp_path):
    tally = tmp_path / "tally"
    parts = [script('echo $1 >> "$0"', tally, n, name="part") for n in range(12)]
    async with dispatcher(cloud) as (queue, pool, logs):
        *_, last = await queue.submit(
            [*parts, script('sort -n "$0"; exit 7', tally, after=("part",))]
        )
        last = await reaches(queue, last, State.COMPLETE)
        output = await logs.read(last.attempts[0].id, Stream.STDOUT, 0)
        assert (last.exit_code, list(map(int, output.split()))) == (7, list(range(12)))
        await eventually(lambda: not cloud.live and not pool.views())
    assert [sshd.logins() for sshd in cloud.hosts.values()] == [1, 1]


async def test_a_new_dispatcher_adopts_containers_by_the_pinned_key(cloud, tmp_path):
    gate = tmp_path / "gate"
    waiter = script('until [ -e "$0" ]; do sleep 0.05; done; echo done', gate)
    async with dispatcher(cloud) as (queue, _, _):
        kept, dropped = await queue.submit([waiter, script("sleep 600")])
        for container in (kept, dropped):
            await reaches(queue, container, State.RUNNING)
    # The secret lives in /run, so a real instance loses it at a reboot.
    cloud.hosts["vm-0"].secret_path.unlink()
    async with dispatcher(cloud) as (queue, _, logs):
        await queue.cancel(dropped.uuid, "not needed")
        gate.touch()
        [attempt] = (await reaches(queue, kept, State.COMPLETE)).attempts
        assert await logs.read(attempt.id, Stream.STDOUT, 0) == b"done\n"
        assert (await reaches(queue, dropped, State.CANCELLED)).outcome is Outcome.CANCELLED
        await eventually(lambda: not cloud.live)


async def test_a_host_with_the_wrong_secret_gets_no_runner_and_no_work(cloud):
    cloud.forged_secret = "not the one"
    async with dispatcher(cloud) as (queue, pool, _):
        [container] = await queue.submit([script("true")])
        await eventually(
            lambda: any("wrong secret" in (view.problem or "") for view in pool.views())
        )
        assert not (await queue.reader.get(container.uuid)).attempts
        assert not cloud.hosts["vm-0"].runner_directory.exists()
