"""The loopback driver, with the real runner."""

import asyncio
import os
import random
import secrets
import sys

import asyncssh
import psutil
import pytest

from dispatcher.drivers.loopback import store
from dispatcher.drivers.loopback.driver import LoopbackDriver
from dispatcher.drivers.protocol import CloudError, Order, Status
from dispatcher.model.container import Outcome, Stream
from dispatcher.model.instance_type import InstanceType
from dispatcher.worker.node import NodeError, Phase
from test.support.polling import eventually
from test.worker.ssh.helpers import KEY, PUBLIC_KEY, job, whole_log


def order(**tags):
    kind = InstanceType("small", "m.small", 2, 2**30)
    return Order(kind, tags, secrets.token_hex(16), "secret", PUBLIC_KEY)


@pytest.fixture
def root(tmp_path):
    return tmp_path / 'it\'s my "$state" é'


@pytest.fixture
async def driver(root):
    """After `close`, it knows only what is on disk, like the driver of a new process."""
    driver = LoopbackDriver(root)
    yield driver
    for path in list(root.glob("lo-*")):
        await driver.destroy(path.name)
    await driver.close()


async def start_sleeper(node, tmp_path):
    pid_file = tmp_path / "pid"
    await node.start(job("sleeper", "sh", "-c", 'echo $$ > "$0"; exec sleep 600', pid_file))
    await eventually(lambda: pid_file.exists() and pid_file.read_text())
    return psutil.Process(int(pid_file.read_text()))


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_tags_filter_the_listing_and_survive_a_restart(driver):
    ours = await driver.create(order(set="a", intent="run"))
    await driver.create(order(set="b"))
    await driver.set_tags(ours.id, {"intent": "hold"})
    await driver.close()
    [listed] = await driver.instances({"set": "a"})
    assert (listed.id, listed.provider_type) == (ours.id, "m.small")
    assert listed.tags == {"set": "a", "intent": "hold"}
    assert listed.endpoint.host_key == ours.endpoint.host_key
    assert await driver.lookup(ours.id) == listed


async def test_a_repeated_order_makes_one_instance(driver):
    same = order()
    first, second = await asyncio.gather(driver.create(same), driver.create(same))
    assert await driver.instances({}) == [first] == [second]


async def test_a_container_travels_whole(driver, nodes, tmp_path):
    node, heard = nodes.connect((await driver.create(order())).endpoint)
    data = random.Random(0).randbytes(5 * 2**20)
    (tmp_path / "data").write_bytes(data)
    script = 'cat "$0"; printf %s "$1" >&2; exit 3'
    await node.boot_probe()
    await node.start(job("a", "sh", "-c", script, tmp_path / "data", "'é\n\udcff"))
    result = await heard.result("a")
    assert (result.outcome, result.exit_code, result.stdout_bytes) == (Outcome.EXITED, 3, len(data))
    assert await whole_log(node, "a", Stream.STDOUT) == data
    assert await whole_log(node, "a", Stream.STDERR) == b"'\xc3\xa9\n\xff"
    assert (await node.report()).attempts == [heard.exits["a"]]
    await node.forget("a")
    assert not (await node.report()).attempts
    assert (await node.revoke("a")).phase is Phase.FORGOTTEN
    assert (await node.revoke("b")).phase is Phase.REVOKED


async def test_commands_get_none_of_our_environment(driver, nodes, monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", "private")
    nodes.configure(boot_probe='echo "[$CLOUD_KEY]"; false')
    with pytest.raises(NodeError, match=r"printed: \[\]"):
        await nodes.connect((await driver.create(order())).endpoint)[0].boot_probe()


async def test_only_our_key_logs_in(driver, nodes):
    endpoint = (await driver.create(order())).endpoint
    node, _ = nodes.connect(endpoint, key=asyncssh.generate_private_key("ssh-ed25519"))
    with pytest.raises(NodeError, match="refused our SSH key"):
        await node.boot_probe()


async def test_a_hung_command_ends_with_its_session(driver, nodes, tmp_path):
    pid_file = tmp_path / "pid"
    nodes.configure(boot_probe=f"sleep 600 & echo $! > {pid_file}; wait")
    node, _ = nodes.connect((await driver.create(order())).endpoint)
    probe = asyncio.create_task(node.boot_probe())
    await eventually(lambda: pid_file.exists() and pid_file.read_text())
    sleeper = psutil.Process(int(pid_file.read_text()))
    await driver.close()
    with pytest.raises(NodeError, match="connection was lost"):
        await probe
    await eventually(lambda: not alive(sleeper))


async def test_containers_survive_close_and_the_runner_is_not_sent_again(
    driver, nodes, root, tmp_path
):
    instance = await driver.create(order())
    sleeper = await start_sleeper(nodes.connect(instance.endpoint)[0], tmp_path)
    [runner] = root.glob("*/runner/crunch-run~*")
    inode = runner.stat().st_ino
    await driver.close()
    node, heard = nodes.connect((await driver.lookup(instance.id)).endpoint)
    assert [status.phase for status in (await node.report()).attempts] == [Phase.RUNNING]
    assert alive(sleeper) and runner.stat().st_ino == inode
    await node.kill("sleeper")
    assert (await heard.result("sleeper")).outcome is Outcome.CANCELLED


DOOMED_DISPATCHER = """
import asyncio, asyncssh, dataclasses, os, pathlib, signal, sys
from test.drivers.test_loopback import LoopbackDriver, order, start_sleeper
from test.worker.ssh.helpers import Nodes

async def main(root):
    key = asyncssh.read_private_key(root.parent / "key")
    ours = dataclasses.replace(order(), public_key=key.export_public_key().decode())
    node, _ = Nodes().connect((await LoopbackDriver(root).create(ours)).endpoint, key=key)
    await start_sleeper(node, root.parent)
    os.killpg(os.getpid(), signal.SIGKILL)

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_containers_survive_kill_9_and_end_with_their_instance(driver, nodes, root):
    KEY.write_private_key(root.parent / "key")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DOOMED_DISPATCHER, root, start_new_session=True
    )
    assert await process.wait() == -9
    sleeper = psutil.Process(int((root.parent / "pid").read_text()))
    [instance] = await driver.instances({})
    node, _ = nodes.connect(instance.endpoint)
    assert [status.phase for status in (await node.report()).attempts] == [Phase.RUNNING]
    await asyncio.gather(driver.destroy(instance.id), driver.destroy(instance.id))
    assert not alive(sleeper)
    assert await driver.lookup(instance.id) is None
    assert not os.listdir(root)
    with pytest.raises(NodeError):
        await node.report()


async def test_an_interrupted_destroy_is_finished_later(driver, nodes, root, tmp_path, monkeypatch):
    instance = await driver.create(order())
    sleeper = await start_sleeper(nodes.connect(instance.endpoint)[0], tmp_path)

    def fail(directory):
        raise OSError("cut short")

    with monkeypatch.context() as patch, pytest.raises(CloudError, match="cut short"):
        patch.setattr(store, "end_everything", fail)
        await driver.destroy(instance.id)
    await driver.close()
    (root / "lo-0123.debris/runner").mkdir(parents=True)
    [listed] = await driver.instances({})
    assert (listed.status, listed.endpoint) == (Status.STOPPED, None)
    await driver.destroy(instance.id)
    assert not alive(sleeper) and not os.listdir(root)


async def test_a_damaged_instance_hides_no_other_and_is_not_taken_for_gone(driver, root):
    damaged, whole = await driver.create(order()), await driver.create(order())
    await driver.close()
    (root / damaged.id / "instance.json").write_text("{")
    assert [instance.id for instance in await driver.instances({})] == [whole.id]
    assert (await driver.lookup(damaged.id)).status is Status.STOPPED
    await driver.destroy(damaged.id)
    assert await driver.lookup(damaged.id) is None


async def test_destroy_touches_nothing_but_its_instance(driver, root, tmp_path):
    instance = await driver.create(order())
    outside = tmp_path / "outside"
    outside.mkdir(0o500)
    (root / instance.id / "link").symlink_to(outside)
    for instance_id in ("lo-0000", "../outside", "", instance.id):
        await driver.destroy(instance_id)
    assert outside.stat().st_mode & 0o777 == 0o500
    assert not os.listdir(root)


async def test_a_failing_disk_is_a_cloud_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CloudError, match="Not a directory"):
        await LoopbackDriver(tmp_path / "file/below").create(order())
