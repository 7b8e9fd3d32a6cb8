import asyncio
import json

import pytest

from dispatcher.config.load import load_config
from dispatcher.drivers.protocol import Order
from dispatcher.model.errors import InvalidInput
from dispatcher.service.cloud_access import open_cloud
from dispatcher.service.purge import purge
from dispatcher.worker.ssh.keys import load_or_create_key
from test.cli.clouds.conftest import ALWAYS
from test.drivers.end_to_end import SMALL, write_config
from test.support.polling import until


def plant(account, cloud, set_id):
    """Returns the names of the instance and its disk."""
    config = load_config(account.config)
    key = load_or_create_key(config).export_public_key().decode()
    tags = {"ArvadosInstanceSetID": set_id} if set_id else {}

    async def create():
        async with open_cloud(config, cloud) as opened:
            order = Order(config.types[f"{cloud}-cheap"], tags, f"{cloud}{set_id}", "", key)
            return (await opened.driver.create(order)).id

    instance_id = asyncio.run(create())
    return {instance_id, f"disk-{instance_id}"}


def test_it_lists_first_and_then_destroys_only_ours_until_confirmed(account):
    account.configure(a={"LooseFilters": ALWAYS, "FailedDestroys": 1, "IgnoredDestroys": 1})
    ours = plant(account, "a", "ours")
    others = plant(account, "a", "ours2") | plant(account, "a", None)
    listing = account.run("purge", "--instance-set", "ours")
    assert [name for name in ours | others if name in listing.stdout] == [max(ours)]
    assert listing.returncode == 0 and account.billed() == ours | others
    reply = json.loads(account.run("purge", "--instance-set", "ours", "--yes", "--json").stdout)
    assert reply["ok"] and {item["id"] for item in reply["items"] if item["gone"]} == ours
    assert account.billed() == others


def test_every_failure_is_reported_and_stops_no_other_cloud(account):
    account.configure(a={"Outages": ALWAYS}, b={"FailedDestroys": ALWAYS}, c={})
    hidden, stuck, _ = (plant(account, cloud, "ours") for cloud in "abc")
    result = account.run("purge", "--instance-set", "ours", "--yes", "--timeout", "3s")
    assert result.returncode == 1 and account.billed() == hidden | stuck
    assert "cloud a: cannot list instances: bad credentials" in result.stderr
    assert f"cloud b: instance {max(stuck)} is not confirmed gone: it is locked" in result.stderr


def test_it_waits_for_the_dispatcher_to_stop_and_then_uses_its_records(account):
    with account.serving() as client:
        client.submit({"command": ["true"], **SMALL})
        until(lambda: list(client.containers(state="Complete")))
        refused = account.run("purge", "--yes")
        assert refused.returncode == 1 and "stop it first" in refused.stderr
    assert account.billed()

    def destroy():
        config = load_config(account.config)
        return asyncio.run(purge(config, cloud=None, set_id=None, destroy=True, timeout_s=60))

    account.configure(b={})
    with pytest.raises(InvalidInput, match="has used the cloud 'a' with the driver moody"):
        destroy()
    account.configure(a={"Region": "south"})
    assert "Region was 'north' and is now 'south'" in destroy().problems[0]
    refused = account.run("serve")
    assert refused.returncode and "Region was 'north' and is now 'south'" in refused.stderr
    account.configure(a={"Blind": ALWAYS})
    assert not destroy().problems and not account.billed()
    account.configure(a={"Region": "south"})
    with account.serving() as client:
        assert not client.instances()


def test_it_names_the_clouds_searched_and_refuses_a_config_that_lacks_a_used_one(account):
    account.configure(a={"Refusals": 1})
    account.run("cloudtest")
    assert ", in a (moody): nothing is left" in account.run("purge", "--yes").stdout
    account.body["Dispatch"]["Clouds"]["a"] = {"Driver": "loopback"}
    refused = account.run("purge", "--yes")
    assert refused.returncode == 2 and "the driver moody, which this config lacks" in refused.stderr
    assert not refused.stdout and "purging" not in refused.stderr
    assert account.run("purge", "--yes", "--cloud", "a").returncode == 0


def test_a_static_host_is_said_to_be_released(account):
    hosts = {"Hosts": [{"Address": "127.0.0.1:1", "User": "crunch"}]}
    account.body["Dispatch"]["Clouds"]["a"] = {"Driver": "static", "DriverParameters": hosts}
    del account.body["InstanceTypes"]["a-dear"]
    write_config(account.body, account.folder)
    plant(account, "a", "ours")
    result = account.run("purge", "--yes", "--instance-set", "ours")
    assert "1 of 1 host released" in result.stdout and "may still run" in result.stdout
    assert "gone" not in result.stdout and "destroy" not in result.stderr


def test_with_no_id_it_says_where_to_read_one(account):
    result = account.run("purge", "--yes")
    assert "purging" not in result.stderr
    assert result.returncode == 2 and "ArvadosInstanceSetID" in result.stderr
    assert not (account.folder / "state").exists()
    for text in ("", "*"):
        assert account.run("purge", "--instance-set", text).returncode == 2
