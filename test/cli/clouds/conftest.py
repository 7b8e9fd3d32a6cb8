"""A config with moody clouds, and what those clouds would bill for."""

import os

import pytest

from test.cli.clouds import moody_cloud
from test.drivers import end_to_end
from test.support.daemon import start

ALWAYS = 10**6


class Account:
    def __init__(self, folder):
        self.folder = folder
        self.configure(a={})

    def configure(self, settings=None, **faults_by_cloud):
        cloud = {"Driver": "moody", "BootProbeCommand": "true", "TimeoutIdle": "1h"}
        clouds = {
            name: cloud | {"DriverParameters": faults} | (settings or {})
            for name, faults in faults_by_cloud.items()
        }
        types = {
            f"{name}-{size}": {"Cloud": name, "VCPUs": 1, "RAM": "1GiB", "Price": price}
            for name in clouds
            for size, price in (("dear", 2), ("cheap", 1))
        }
        self.body = {"Dispatch": {"Clouds": clouds}, "InstanceTypes": types}
        self.config = end_to_end.write_config(self.body, self.folder)

    def run(self, name, *args):
        result = end_to_end.command(name, self.body, self.folder, {}, *args)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def start(self, name, *args):
        return start(name, "--config", self.config, *args)

    def serving(self):
        return end_to_end.serving(self.body, self.folder, {})

    def billed(self):
        return {path.name for path in self.folder.glob("clouds/*/*/*")}


@pytest.fixture
def account(tmp_path, monkeypatch):
    moody_cloud.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{tmp_path}")
    return Account(tmp_path)
