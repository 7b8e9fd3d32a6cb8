import base64

import pytest

from dispatcher.drivers.protocol import Order, Status
from test.drivers.arvados import OWNERSHIP, SECRET, SET_ID, TAGS
from test.drivers.contract import PUBLIC_KEY

pytestmark = pytest.mark.real


async def test_instances_pass_between_arvados_and_us(shop, proxy, account):
    tags = [{"Key": key, "Value": value} for key, value in TAGS.items()]
    [theirs] = account.ec2.run_instances(
        ImageId=account.image,
        InstanceType="m5.large",
        MinCount=1,
        MaxCount=1,
        SubnetId=account.subnets[0],
        TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
    )["Instances"]
    [found] = await shop.driver.instances(OWNERSHIP)
    assert (found.tags, found.endpoint.host) == (TAGS, theirs["PrivateIpAddress"])
    await shop.driver.destroy(found.id)
    assert (await shop.driver.lookup(found.id)).status is Status.TERMINATED

    ours = await shop.driver.create(
        Order(shop.config.types["small"], TAGS, "ab", SECRET, PUBLIC_KEY)
    )
    assert b"arvados-instance-secret" in base64.b64decode(proxy.sent("RunInstances")[0]["UserData"])
    filters = {"tag:ArvadosInstanceSetID": SET_ID, "instance-state-name": "running"}
    [listed] = account.ec2.describe_instances(
        Filters=[{"Name": name, "Values": [value]} for name, value in filters.items()]
    )["Reservations"]
    assert listed["Instances"][0]["InstanceId"] == ours.id
    await shop.driver.destroy(ours.id)
