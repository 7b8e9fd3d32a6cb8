"""Workflow engines and TES libraries, where .ci/run installs them, against a real dispatcher."""

import json
import subprocess
import urllib.request
from pathlib import Path

import pytest

from test.scheduler.staging.conftest import Site
from test.support.host_files import programs_layer
from test.support.polling import until
from test.support.registry import busybox_layer

CLIENTS = Path("/opt/tes-clients")
EXAMPLES = Path(__file__).parents[2] / "examples"
TOKEN = "0123456789abcdef" * 2


class TesSite(Site):
    """Runs on podman. `data` is a storage root, and every container sees `shared`."""

    def __init__(self, folder, podman, mounts=()):
        self.folder, self.config = folder, folder / "config.json"
        self.data, self.shared = folder / "data", folder / "shared"
        self.data.mkdir()
        self.shared.mkdir()
        kind = {"VCPUs": 16, "RAM": "64GiB", "IncludedScratch": "10GB", "Price": 0.08}
        body = {
            "ManagementToken": TOKEN,
            "Dispatch": {
                "Listen": "127.0.0.1:0",
                "StateDir": "state",
                "StorageRoots": ["data"],
                "Mounts": [{"Source": str(self.shared), "ReadOnly": False}, *map(str, mounts)],
                "EngineEnvironment": podman.environment,
                "KillGrace": "1s",
            },
            "Containers": {"RuntimeEngine": "podman", "CloudVMs": {"MaxInstances": 1}},
            "InstanceTypes": {"small": kind},
        }
        self.config.write_text(json.dumps(body))
        self.start()
        self.url = (folder / "state" / "url").read_text().strip()

    def ask(self, path, body=None):
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, headers)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def tasks(self, name_prefix):
        return self.ask(f"tasks?view=FULL&name_prefix={name_prefix}")["tasks"]

    def await_state(self, task_id, *states):
        until(lambda: self.ask(f"tasks/{task_id}")["state"] in states)
        return self.ask(f"tasks/{task_id}?view=FULL")


@pytest.fixture(scope="package")
def site(tmp_path_factory, podman):
    site = TesSite(tmp_path_factory.mktemp("site"), podman)
    yield site
    site.close()


@pytest.fixture
def data(site, tmp_path):
    folder = site.data / tmp_path.name
    folder.mkdir()
    return folder


@pytest.fixture(scope="package")
def bash_image(podman, registry):
    name = registry.push_layers("test/bash:1", [busybox_layer(), programs_layer("bash")])
    podman.run("pull", "--tls-verify=false", name)
    return name


def installed(path):
    assert (CLIENTS / path).exists(), f"{CLIENTS / path} is missing; .ci/run installs it"
    return CLIENTS / path


def call(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
