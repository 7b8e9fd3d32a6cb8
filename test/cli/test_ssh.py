"""`instance ssh`, with OpenSSH's client and servers."""

import asyncio
import getpass
import sys

import pytest

from dispatcher.cli import openssh
from dispatcher.config.load import load_config
from dispatcher.model.errors import InvalidInput
from test.api.conftest import TOKEN, serving
from test.support.daemon import cli
from test.support.sshd import Sshd
from test.worker.ssh.helpers import KEY, PUBLIC_KEY

pytestmark = pytest.mark.real
CONFIG = """
ManagementToken: {token}
Dispatch: {{Listen: "127.0.0.1:0", StateDir: state}}
Containers:
  DispatchPrivateKey: key
  RuntimeEngine: process
  CloudVMs:
    Driver: static
    Bastion: {{Address: "127.0.0.1:{gate.port}", User: {user}, KnownHosts: known %h hosts}}
    DriverParameters:
      KnownHosts: known %h hosts
      Hosts:
        - Address: 127.0.0.1:{node.port}
          User: {user}
          Directory: {node.runner_directory}
          Python: {python}
InstanceTypes:
  small: {{VCPUs: 1, RAM: 2GiB}}
"""


async def test_a_command_goes_through_the_bastion_word_for_word(tmp_path):
    config, keys = tmp_path / "config.yml", tmp_path / "known %h hosts"
    (tmp_path / "key").touch(0o600)
    KEY.write_private_key(tmp_path / "key")
    async with Sshd(tmp_path / "a", PUBLIC_KEY) as gate, Sshd(tmp_path / "b", PUBLIC_KEY) as node:
        keys.write_text("".join(f"[127.0.0.1]:{s.port} {s.host_key}\n" for s in (gate, node)))
        names = {"token": TOKEN, "user": getpass.getuser(), "python": sys.executable}
        config.write_text(CONFIG.format(gate=gate, node=node, **names))
        async with serving(load_config(config)) as api:
            instance = (await api.finished({"command": ["true"]}))["instance"]
            words = ["instance", "ssh", "--config", config, instance, "--"]
            script = ["sh", "-c", 'cat; echo "$0"; exit 7', "$HOME; 'b"]
            ran = await asyncio.to_thread(cli, *words, *script, input=b"a")
            assert (ran.returncode, ran.stdout, ran.stderr) == (7, b"a$HOME; 'b\n", b"")
            assert gate.logins() == 2


async def test_only_the_pinned_host_key_is_accepted(tmp_path, capfd):
    async with Sshd(tmp_path, PUBLIC_KEY) as node:
        login = {"host": node.host, "port": node.port, "user": getpass.getuser()}
        login |= {"known_hosts": None, "bastion": None}
        for host_key, code in (node.host_key, 0), (PUBLIC_KEY, 255):
            pinned = login | {"host_key": host_key}
            assert openssh.log_in(pinned, KEY.export_private_key(), ["true"], False) == code
        assert node.logins() == 1
        assert "Host key verification failed" in capfd.readouterr().err


def test_a_loopback_instance_takes_a_command_with_the_dispatchers_key_only(daemon):
    instance = daemon.json("run", "--", "true")["items"][0]["instance"]
    assert daemon.cli("instance ssh", instance, "--", "echo", "hi").stdout == b"hi\n"
    with pytest.raises(InvalidInput, match="key is not here"):
        openssh.private_key(daemon.config, PUBLIC_KEY)
