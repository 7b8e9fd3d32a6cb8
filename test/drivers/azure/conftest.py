import secrets

import pytest

from dispatcher.config.sections.cloud import CloudSettings
from dispatcher.drivers.azure import plugin
from dispatcher.drivers.protocol import Order, Setup
from dispatcher.model.instance_type import InstanceType
from test.drivers.azure.fake import IMAGE, FakeAzure
from test.drivers.contract import PUBLIC_KEY, SET

OURS = {SET: "ours"}
SMALL = InstanceType("small", "Standard_D2s_v5", 2, 2**33, image_id=IMAGE)


def setup_of(folder, parameters, types=(SMALL,), **cloud):
    settings = CloudSettings.model_validate(
        {"Driver": "azure", "DriverParameters": parameters, **cloud}
    )
    tags = {**settings.resource_tags, f"{settings.tag_key_prefix}InstanceSetID": "ours"}
    return Setup("default", settings, types, folder, folder, "CloudVMs", tags)


def order(instance_type=SMALL, tags=OURS):
    return Order(instance_type, tags, secrets.token_hex(32), "instance-secret", PUBLIC_KEY)


@pytest.fixture
def azure(tmp_path):
    cloud = FakeAzure(tmp_path)
    yield cloud
    cloud.close()


@pytest.fixture
async def connect(azure, tmp_path):
    drivers = []

    def connect(**changes):
        setup = setup_of(tmp_path, azure.parameters(**changes))
        plugin.check(setup)
        drivers.append(plugin.open(setup))
        return drivers[-1]

    yield connect
    for driver in drivers:
        await driver.close()
