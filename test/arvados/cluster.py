"""An Arvados config.yml, and the whole service on it, over the stub cloud's real SSH."""

from unittest.mock import patch

import asyncssh
import yaml

from dispatcher.config.load import load_config
from dispatcher.config.paths import ArvadosFile
from dispatcher.service.arvados import ArvadosService
from test.support.arvados_api import CLUSTER, ROOT_TOKEN
from test.support.polling import eventually
from test.test_stress import stress_settings

MANAGEMENT_TOKEN = "managementtoken" * 3
KEY = asyncssh.generate_private_key("ssh-ed25519")
PUBLIC_KEY = KEY.export_public_key().decode().strip()


def write_config(folder, api_url, settings):
    (folder / "crunch-run").write_text("the runner")
    cloud_vms = {"Enable": True, "Driver": "loopback", "PollInterval": "20ms"}
    cloud_vms["DeployRunnerBinary"] = str(folder / "crunch-run")
    containers = {
        "DispatchPrivateKey": KEY.export_private_key().decode(),
        "LocalKeepBlobBuffersPerVCPU": 0,
        **settings["Containers"],
        "CloudVMs": cloud_vms | settings["Containers"]["CloudVMs"],
    }
    cluster = {
        "SystemRootToken": ROOT_TOKEN,
        "ManagementToken": MANAGEMENT_TOKEN,
        "Services": {
            "Controller": {"ExternalURL": api_url},
            "DispatchCloud": {"InternalURLs": {"http://127.0.0.1:0": {}}},
        },
        **settings,
        "Containers": containers,
    }
    path = folder / "config.yml"
    path.write_text(yaml.safe_dump({"Clusters": {CLUSTER: cluster}}))
    return path


class StubService(ArvadosService):
    def __init__(self, folder, api_url, cloud, dispatch=(), **cloud_vms):
        settings = stress_settings()
        settings["Containers"]["CloudVMs"] |= cloud_vms
        settings["Dispatch"].update(dispatch, StateDir=str(folder / "state"))
        super().__init__(load_config(ArvadosFile(write_config(folder, api_url, settings))))
        self._cloud = cloud

    async def __aenter__(self):
        with patch("dispatcher.service.base.open_driver", lambda config, name: self._cloud):
            return await super().__aenter__()

    async def until(self, condition):
        def holds():
            if self.scheduling.failure.done():
                self.scheduling.failure.result()
            self.scheduling.check()
            self._cloud.truth.check()
            return condition()

        await eventually(holds)


def in_state(api, *states):
    return [uuid for uuid, container in api.containers.items() if container["state"] in states]
