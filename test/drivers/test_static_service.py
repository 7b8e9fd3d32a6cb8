"""Static hosts under a real `serve`, over real sshds and through a bastion."""

import asyncio
import getpass
import json
import signal
import sys
from contextlib import AsyncExitStack

import pytest

from crunch_run.teardown import end_everything
from test.support.daemon import Daemon, gate
from test.support.polling import until
from test.support.sshd import Sshd
from test.worker.ssh.helpers import KEY, PUBLIC_KEY

pytestmark = pytest.mark.real


class Lab(Daemon):
    """Two hosts that share a directory, as over NFS."""

    def __init__(self, folder, bastion, hosts):
        self.folder, self.config = folder, folder / "config.json"
        self.bastion, self.hosts = bastion, hosts
        lines = [f"[{one.host}]:{one.port} {one.host_key}\n" for one in (bastion, *hosts)]
        (folder / "known").write_text("".join(lines))
        self.configure(hosts)
        self.start()

    def configure(self, hosts):
        def login(sshd):
            return {"Address": f"{sshd.host}:{sshd.port}", "User": getpass.getuser()}

        shared = {"Directory": str(self.folder / "nfs"), "Python": sys.executable}
        cloud = {
            "Driver": "static",
            "DriverParameters": {
                "KnownHosts": "known",
                "Hosts": [login(h) | shared for h in hosts],
            },
            "Bastion": login(self.bastion) | {"KnownHosts": "known"},
            **dict.fromkeys(["ProbeInterval", "TimeoutIdle", "TimeoutProbe"], "100ms"),
        }
        body = {
            "ManagementToken": "0123456789abcdef" * 2,
            "Dispatch": {"Listen": "127.0.0.1:0", "StateDir": "state", "Clouds": {"lab": cloud}},
            "Containers": {"DispatchPrivateKey": KEY.export_private_key().decode()},
            "InstanceTypes": {"tower": {"VCPUs": 1, "RAM": "2GiB"}},
        }
        self.config.write_text(json.dumps(body))

    def occupy_both(self):
        script = gate(self.folder / "go")
        made = self.client.submit([{"command": ["sh", "-c", script], "ram": "64MiB"}] * 2)
        uuids = [container["uuid"] for container in made]
        until(lambda: {self.client.get(uuid)["state"] for uuid in uuids} == {"Running"})
        return uuids

    def finish(self, uuid):
        (self.folder / "go").touch()
        until(lambda: self.client.get(uuid)["state"] == "Complete")
        return [attempt["outcome"] for attempt in self.client.get(uuid)["attempts"]]

    def instance(self, sshd):
        found = (one for one in self.client.instances() if (one["id"] or "").startswith(sshd.host))
        return next(found, None)


@pytest.fixture
async def lab(tmp_path):
    async with AsyncExitStack() as stack:
        bastion, *hosts = [
            await stack.enter_async_context(Sshd(tmp_path / host, PUBLIC_KEY, host=host))
            for host in ("127.0.0.1", "127.0.0.2", "127.0.0.3")
        ]
        lab = Lab(tmp_path, bastion, hosts)
        yield lab
        lab.stop(signal.SIGKILL)
        for directory in tmp_path.glob("nfs/*"):
            await asyncio.to_thread(end_everything, directory)


def test_a_host_that_left_the_config_finishes_its_work_after_a_restart(lab):
    uuids = lab.occupy_both()
    kept = lab.instance(lab.hosts[0])["id"]
    lab.stop(signal.SIGKILL)
    lab.configure(lab.hosts[:1])
    lab.start()
    assert [lab.finish(uuid) for uuid in uuids] == [["exited"], ["exited"]]
    until(lambda: [(i["id"], i["state"]) for i in lab.client.instances()] == [(kept, "idle")])
    assert len(list(lab.folder.glob("nfs/*"))) == 2
    assert lab.bastion.logins() == 2


async def test_work_waits_for_a_silent_host_until_the_admin_kills_it(lab):
    uuids = lab.occupy_both()
    silent = lab.instance(lab.hosts[1])
    [stranded] = silent["containers"]
    lab.hosts[1].stop()
    until(lambda: "cannot reach" in (lab.instance(lab.hosts[1])["problem"] or ""))
    assert [lab.finish(uuid) for uuid in uuids if uuid != stranded] == [["exited"]]
    assert lab.cli("run", "--ram", "64MiB", "--", "echo", "hello").stdout == b"hello\n"
    assert lab.client.get(stranded)["state"] == "Running"
    assert lab.instance(lab.hosts[1])["id"] == silent["id"]

    assert b"waives the promise" in lab.cli("instance kill", silent["id"]).stderr
    assert lab.finish(stranded) == ["lost", "exited"]
    await lab.hosts[1].start()
    until(lambda: (lab.instance(lab.hosts[1]) or {}).get("state") == "idle")
    assert lab.instance(lab.hosts[1])["id"] != silent["id"]
