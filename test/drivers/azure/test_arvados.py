import asyncio
import re

import pytest

from test.drivers.arvados import OWNERSHIP, SET_ID, TAGS
from test.drivers.azure.conftest import order
from test.drivers.azure.fake import DISK, NIC, VM

pytestmark = pytest.mark.real


async def test_arvados_can_find_the_address_of_our_vm(azure, connect):
    await connect().create(order(tags=TAGS))
    [name] = azure.things[VM]
    assert re.fullmatch(f"compute-{SET_ID}-[0-9a-z]{{15}}", name)
    assert azure.names() == [name, f"{name}-nic", f"{name}-os"]
    assert azure.things[VM][name]["tags"] == TAGS


async def test_a_vm_of_arvados_is_listed_and_destroyed_with_the_parts_that_outlast_it(
    azure, connect
):
    name = f"compute-{SET_ID}-{'x7' * 7}z"
    address = {"properties": {"privateIPAddress": "127.0.0.9"}}
    nic = azure.add(
        NIC, f"{name}-nic", {"tags": TAGS, "properties": {"ipConfigurations": [address]}}
    )
    disk = azure.add(DISK, f"{name}-os", {})
    properties = {
        "hardwareProfile": {"vmSize": "Standard_D2s_v5"},
        "networkProfile": {"networkInterfaces": [{"id": nic["id"], "properties": {}}]},
        "storageProfile": {"osDisk": {"name": disk["name"]}},
    }
    vm = azure.add(VM, name, {"tags": TAGS, "properties": properties})
    nic["properties"]["virtualMachine"], disk["managedBy"] = {"id": vm["id"]}, vm["id"]
    other_clusters = azure.add(DISK, f"compute-{'0' * 32}-{'a' * 15}-os", {})
    driver = connect()
    [found] = await driver.instances(OWNERSHIP)
    assert (found.tags, found.endpoint.host) == (TAGS, "127.0.0.9")
    assert await driver.leftovers(OWNERSHIP) == []
    await driver.destroy(found.id)
    while await driver.lookup(found.id):
        await asyncio.sleep(0.01)
    assert len(azure.names()) == 3
    for leftover in await driver.leftovers(OWNERSHIP):
        await driver.remove_leftover(leftover)
    assert azure.names() == [other_clusters["name"]]
