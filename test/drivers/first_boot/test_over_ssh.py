import asyncio
import hashlib
from contextlib import closing
from unittest.mock import Mock

import asyncssh
import psutil
import pytest

from dispatcher.config.load import parse_config
from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers import first_boot
from dispatcher.worker.node import FirstBootFailed, Target
from dispatcher.worker.ssh.connector import SshConnector
from test.drivers.first_boot.support import SECRET, order
from test.support.guest import Guest

pytestmark = pytest.mark.real


@pytest.fixture
def guest(tmp_path):
    with Guest(tmp_path, "127.7.0.4", None) as guest:
        yield guest


def boot(guest, **fields):
    key = asyncssh.generate_private_key("ssh-ed25519")
    ordered = order(public_key=key.export_public_key().decode(), **fields)
    guest.boot(first_boot.script(ordered, user=Guest.USER, spot_notice="ec2"))
    cloud = {"BootProbeCommand": CloudSettings().boot_probe_command}
    config = parse_config({"Containers": {"CloudVMs": cloud}}, guest.folder)
    endpoint = first_boot.endpoint(guest.address, guest.port, Guest.USER)
    target = Target("i-1", "default", endpoint, hashlib.sha256(SECRET.encode()).hexdigest(), None)
    return closing(SshConnector(key, lambda: config)(target, Mock()))


async def test_a_booted_spot_guest_reports_its_ram_and_its_notice(guest):
    with boot(guest, kind={"preemptible": True}) as node:
        await node.boot_probe()
        report = await node.report()
        assert (report.ram_bytes, report.preempted) == (psutil.virtual_memory().total, None)
        guest.metadata.preempt()
        async with asyncio.timeout(30):
            while not (notice := (await node.report()).preempted):
                await asyncio.sleep(0.05)
        assert "terminate" in notice


async def test_a_failed_step_is_the_error_of_the_boot_probe_and_of_the_runner(guest):
    guest.fail("apt-get", "E: Unable to locate package podman")
    reason = "first boot failed to install the container engine: .*Unable to locate package podman$"
    with boot(guest) as node:
        for call in (node.boot_probe, node.report):
            with pytest.raises(FirstBootFailed, match=reason):
                await call()
