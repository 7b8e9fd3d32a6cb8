"""What the tests of nodes and drivers share."""

from pathlib import Path

import asyncssh

from dispatcher.config.load import parse_config
from dispatcher.model.container import Spec, Step
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.model.resources import Resources
from dispatcher.worker.node import Job, Target
from dispatcher.worker.ssh.connector import SshConnector
from test.support.polling import eventually

KEY = asyncssh.generate_private_key("ssh-ed25519")
PUBLIC_KEY = KEY.export_public_key().decode().strip()


class Heard:
    def __init__(self):
        self.host_keys = []
        self.exits = {}
        self.breaks = 0

    def connected(self, host_key):
        self.host_keys.append(host_key)

    def exited(self, status):
        self.exits[status.attempt_id] = status

    def logs_grew(self, attempt_id, sizes):
        pass

    def disconnected(self):
        self.breaks += 1

    async def result(self, attempt_id):
        await eventually(lambda: attempt_id in self.exits)
        return self.exits[attempt_id].result


class Nodes:
    """Makes nodes, and closes them all at the end."""

    def __init__(self):
        self._made = []
        self.configure()

    def configure(self, boot_probe="true", **dispatch):
        data = {"Dispatch": dispatch, "Containers": {"CloudVMs": {"BootProbeCommand": boot_probe}}}
        self.config = parse_config(data, Path("/"))

    def connect(self, endpoint, *, key=KEY, secret_sha256="", pinned=None):
        heard = Heard()
        target = Target("i-1", DEFAULT_CLOUD, endpoint, secret_sha256, pinned)
        self._made.append(SshConnector(key, lambda: self.config)(target, heard))
        return self._made[-1], heard

    def close(self):
        for node in self._made:
            node.close()


def job(attempt_id, *command):
    spec = Spec((Step(tuple(map(str, command))),), Resources(100, 2**28))
    return Job(attempt_id, 1, f"container-{attempt_id}", spec, "process", kill_grace_s=1)


async def whole_log(node, attempt_id, stream):
    data = b""
    while chunk := await node.read_log(attempt_id, stream, len(data)):
        data += chunk
    return data
