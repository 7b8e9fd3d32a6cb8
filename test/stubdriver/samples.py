"""Values for tests that speak to a modelled cloud with no dispatcher."""

import asyncio
import hashlib

from dispatcher.drivers.protocol import Order
from dispatcher.model.container import Spec, Step
from dispatcher.model.instance_type import DEFAULT_CLOUD, InstanceType
from dispatcher.model.resources import Resources
from dispatcher.worker.node import Job, Target

SECRET = "0123456789abcdef"


def order(public_key=""):
    kind = InstanceType("two", "two", vcpus=2, ram_bytes=2**30)
    return Order(kind, {"set": "ours"}, "00ff", SECRET, public_key)


def target(instance):
    digest = hashlib.sha256(SECRET.encode()).hexdigest()
    return Target(instance.id, DEFAULT_CLOUD, instance.endpoint, digest, None)


def job(attempt_id, uuid, seconds=600, vcpus=1):
    spec = Spec((Step(("sleep", str(seconds))),), Resources(vcpus * 100, 2**20))
    return Job(attempt_id, 1, uuid, spec, "process", 1)


class Events:
    def __init__(self):
        self.exits = asyncio.Queue()

    def connected(self, host_key):
        pass

    def exited(self, status):
        self.exits.put_nowait(status)

    def logs_grew(self, attempt_id, sizes):
        pass

    def disconnected(self):
        pass
