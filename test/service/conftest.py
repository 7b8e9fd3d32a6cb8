import json

import pytest

from test.support.daemon import Daemon

TOKEN = "0123456789abcdef0123456789abcdef"


def configure(daemon, *, types=None, token=TOKEN, listen="127.0.0.1:0", **cloud):
    body = {
        "ManagementToken": token,
        "Dispatch": {"Listen": listen, "StateDir": "state"},
        "Containers": {"CloudVMs": cloud},
        "InstanceTypes": types or {"small": {"VCPUs": 8, "RAM": "32GiB", "Price": 0.08}},
    }
    daemon.config.write_text(json.dumps(body))


def logged(daemon, event):
    lines = (daemon.folder / "log").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


@pytest.fixture
def own_daemon(tmp_path):
    daemon = Daemon(tmp_path)
    try:
        yield daemon
        if daemon.process.poll() is not None:
            daemon.start()
        daemon.clear()
    finally:
        daemon.process.kill()
        daemon.process.wait()
