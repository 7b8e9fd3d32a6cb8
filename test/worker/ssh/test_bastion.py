"""Nodes behind a bastion, with a real sshd for each."""

import asyncio
import getpass
import socket

import psutil
import pytest

from dispatcher.config.load import parse_config
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.worker.node import NodeError, Target
from dispatcher.worker.ssh import bastion
from dispatcher.worker.ssh.connector import SshConnector
from test.support.polling import eventually
from test.support.sshd import Sshd
from test.worker.ssh.helpers import KEY, PUBLIC_KEY, Heard, job

pytestmark = pytest.mark.real


class Site:
    def __init__(self, folder, gate, host):
        self.folder, self.gate, self.host = folder, gate, host
        self.nodes = []
        (folder / "hosts").write_text(f"[{gate.host}]:{gate.port} {gate.host_key}\n")
        self.configure()
        self._connector = SshConnector(KEY, lambda: self.config)

    def configure(self, port=None, **dispatch):
        address = f"{self.gate.host}:{port or self.gate.port}"
        gate = {"Address": address, "User": getpass.getuser(), "KnownHosts": "hosts"}
        body = {"Dispatch": dispatch, "Containers": {"CloudVMs": {"Bastion": gate}}}
        self.config = parse_config(body, self.folder)

    def node(self, heard=None, host_key=None):
        endpoint = self.host.endpoint(host_key=host_key or self.host.host_key)
        target = Target("i-1", DEFAULT_CLOUD, endpoint, "", None)
        self.nodes.append(self._connector(target, heard or Heard()))
        return self.nodes[-1]

    def gate_sessions(self):
        return psutil.Process(self.gate._process.pid).children(recursive=True)


@pytest.fixture
async def site(tmp_path, request):
    async with (
        Sshd(tmp_path / "gate", PUBLIC_KEY, **getattr(request, "param", {})) as gate,
        Sshd(tmp_path / "host", PUBLIC_KEY, host="127.0.0.2") as host,
    ):
        site = Site(tmp_path, gate, host)
        yield site
        for node in site.nodes:
            node.close()


async def test_nodes_share_one_connection_which_ends_with_the_last(site):
    heard = Heard()
    first, second, last = site.node(), site.node(), site.node(heard)
    await asyncio.gather(first.boot_probe(), second.boot_probe(), last.boot_probe())
    first.close()
    second.close()
    await last.start(job("a", "sh", "-c", "exit 7"))
    assert (await heard.result("a")).exit_code == 7
    assert (site.gate.logins(), site.host.logins()) == (1, 3)
    last.close()
    await eventually(lambda: not site.gate_sessions())


async def test_a_broken_bastion_is_named_and_dialled_again(site, monkeypatch):
    monkeypatch.setattr(bastion, "RETRY_PAUSE_S", 0)
    heard = Heard()
    node = site.node(heard)
    await node.report()
    site.gate.stop()
    await eventually(lambda: heard.breaks)
    with pytest.raises(NodeError, match=f"connect to the bastion 127.0.0.1 port {site.gate.port}"):
        await node.report()
    await site.gate.start()
    await node.report()


async def test_a_bastion_that_falls_silent_is_given_up(site):
    site.configure(TimeoutConnect="2s")
    heard = Heard()
    node = site.node(heard)
    await node.report()
    frozen = site.gate_sessions()
    try:
        for process in frozen:
            process.suspend()
        await eventually(lambda: heard.breaks)
        await node.report()
        assert site.gate.logins() == 2
    finally:
        for process in frozen:
            process.resume()


async def test_a_bastion_that_never_greets_has_a_deadline(site):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        (site.folder / "hosts").write_text(f"[127.0.0.1]:{port} {PUBLIC_KEY}\n")
        site.configure(port, TimeoutConnect="100ms")
        with pytest.raises(NodeError, match=r"no SSH handshake with the bastion .* within 0\.1s"):
            await site.node().boot_probe()


async def test_a_refused_login_is_not_repeated_for_each_node(site, monkeypatch):
    monkeypatch.setattr(bastion, "RETRY_PAUSE_S", 600)
    (site.gate.directory / "authorized_keys").write_text("")
    with pytest.raises(NodeError, match=r"the bastion .* refused our SSH key"):
        await site.node().boot_probe()
    (site.gate.directory / "authorized_keys").write_text(PUBLIC_KEY)
    with pytest.raises(NodeError, match=r"the bastion .* refused our SSH key"):
        await site.node().boot_probe()


async def test_both_host_keys_are_checked(site):
    with pytest.raises(NodeError, match=r"host key of 127\.0\.0\.2 .*\(through the bastion"):
        await site.node(host_key=site.gate.host_key).boot_probe()
    site.nodes[0].close()
    (site.folder / "hosts").write_text(f"[127.0.0.1]:{site.gate.port} {site.host.host_key}\n")
    with pytest.raises(NodeError, match="host key of the bastion"):
        await site.node().boot_probe()
    assert site.host.logins() == 0


async def test_a_dead_node_costs_the_others_nothing(site):
    site.host.stop()
    with pytest.raises(NodeError, match=r"the bastion .* cannot reach 127\.0\.0\.2"):
        await site.node().boot_probe()
    await site.host.start()
    await site.node().boot_probe()
    assert site.gate.logins() == 1


@pytest.mark.parametrize("site", [{"AllowTcpForwarding": "no"}], indirect=True)
async def test_a_bastion_that_forbids_forwarding_says_so(site):
    with pytest.raises(NodeError, match="check its AllowTcpForwarding"):
        await site.node().boot_probe()
