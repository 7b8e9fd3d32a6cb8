"""A cluster's config, and nodes that are closed at the end."""

import json

from dispatcher.config.load import load_config
from dispatcher.model.container import Spec, Step
from dispatcher.model.instance import InstanceRecord
from dispatcher.model.instance_type import DEFAULT_CLOUD
from dispatcher.model.resources import Resources
from dispatcher.worker.arvados.connector import ArvadosConnector
from dispatcher.worker.arvados.runner import load_runner
from dispatcher.worker.node import Job, Target
from dispatcher.worker.tags import token_of
from test.support.arvados_api import CLUSTER, ROOT_TOKEN
from test.worker.ssh.helpers import KEY, Heard

UUID, OTHER_UUID = (f"{CLUSTER}-dz642-{letter * 15}" for letter in "ab")
SECRET = "5e" * 20
RECORD = InstanceRecord(token_of(SECRET), DEFAULT_CLOUD, "small", 0.1, created_at=0.0)


def configure(folder, cloud=None, containers=None, **cluster):
    cloud = {"Driver": "ec2", "ImageID": "ami-1", "BootProbeCommand": "has-booted"} | (cloud or {})
    containers = {"CloudVMs": cloud, "LocalKeepBlobBuffersPerVCPU": 0} | (containers or {})
    small = {"ProviderType": "m5.large", "VCPUs": 2, "RAM": "8GiB", "Price": 0.1}
    settings = {
        "SystemRootToken": ROOT_TOKEN,
        "Services": {"Controller": {"ExternalURL": "https://api.invalid:8443/"}},
        "Containers": containers,
        "InstanceTypes": {"small": small, "spot": small | {"Preemptible": True}},
        "Dispatch": {"StateDir": "state"},
    }
    path = folder / "config.yml"
    path.write_text(json.dumps({"Clusters": {CLUSTER: settings | cluster}}))
    return load_config(path)


def target(endpoint, secret=SECRET, record=RECORD):
    return Target("i-1", DEFAULT_CLOUD, endpoint, token_of(secret), None, lambda: record)


def job(attempt_id, uuid=UUID):
    return Job(attempt_id, 1, uuid, Spec((Step(()),), Resources()), "docker", 0)


async def phases(node):
    return {status.attempt_id: status.phase for status in (await node.report()).attempts}


class Nodes:
    def __init__(self):
        self._made = []

    def connect(self, config, endpoint, **about):
        """Each is of a new dispatcher process."""
        connector, heard = ArvadosConnector(KEY, lambda: config, load_runner(config)), Heard()
        self._made.append(connector(target(endpoint, **about), heard))
        return self._made[-1], heard

    def close(self):
        for node in self._made:
            node.close()
