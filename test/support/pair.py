"""Two real dispatchers on one PostgreSQL database and one state directory."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from dispatcher.client.api import ApiClient
from dispatcher.client.discovery import TOKEN_VARIABLE, URL_VARIABLE, locator
from dispatcher.client.leader import Role, ask_roles
from test.support.polling import until

TOKEN = "0123456789abcdef0123456789abcdef"
COMMAND = [sys.executable, "-m", "dispatcher"]


class Member:
    def __init__(self, folder, name, settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self.url = f"http://{address}"
        self.config, self.log = folder / f"{name}.json", folder / f"{name}.log"
        body = {
            "ManagementToken": TOKEN,
            "Dispatch": {"Listen": address, "StateDir": "state", **settings},
            "Containers": {"RuntimeEngine": "process", "CloudVMs": {"MaxInstances": 1}},
            "InstanceTypes": {"small": {"VCPUs": 4, "RAM": "32GiB", "Price": 0.08}},
        }
        self.config.write_text(json.dumps(body))
        self.process = None

    def start(self):
        with self.log.open("a") as log:
            serve = [*COMMAND, "serve", "--config", self.config]
            self.process = subprocess.Popen(serve, stdout=log, stderr=log)

    def role(self):
        assert self.process.poll() is None, self.log.read_text()
        return ask_roles([self.url], TOKEN)[self.url]

    def kill(self):
        if self.process:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()


class Pair:
    def __init__(self, members):
        self.members = members
        urls = ",".join(member.url for member in members)
        self.environment = {URL_VARIABLE: urls, TOKEN_VARIABLE: TOKEN}
        with mock.patch.dict(os.environ, self.environment):
            self.client = ApiClient(locator(None), patience_s=60)

    def settled(self):
        """The leader and the standby, once there is one of each."""

        def both():
            roles = {member.role(): member for member in self.members}
            if roles.keys() == {Role.LEADER, Role.STANDBY}:
                return roles[Role.LEADER], roles[Role.STANDBY]

        return until(both)


@contextmanager
def running_pair(folder, queue, **settings):
    members = [Member(folder, name, {"Queue": queue, **settings}) for name in ("one", "two")]
    with ExitStack() as stack:
        purge = [*COMMAND, "purge", "--yes", "--config", members[0].config]
        stack.callback(until, lambda: not subprocess.run(purge, capture_output=True).returncode)
        for member in members:
            stack.callback(member.kill)
            member.start()
        yield Pair(members)
        for member in members:
            member.process.terminate()
            member.process.wait(60)
