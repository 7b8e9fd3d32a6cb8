"""The static driver's leases. Nothing here connects to a host."""

import re
import secrets

import pytest

from dispatcher.config.load import parse_config
from dispatcher.drivers.protocol import CloudError, NoCapacity, Order
from dispatcher.drivers.registry import check_drivers, open_driver
from dispatcher.durable import write_durably
from dispatcher.model.errors import InvalidInput

OURS = {"ArvadosInstanceSetID": "ours"}


def host(address="node1.invalid", **keys):
    return {"Address": address, "User": "crunch", "Type": "big", **keys}


@pytest.fixture
def configure(tmp_path):
    def configure(*hosts):
        parameters = {"Hosts": list(hosts), "KnownHosts": "hosts"}
        cloud = {"Driver": "static", "SSHPort": 2200, "DriverParameters": parameters}
        types = {name: {"VCPUs": 1, "RAM": "1GiB"} for name in ("big", "small")}
        body = {"Dispatch": {"StateDir": "state", "Clouds": {"lab": cloud}}, "InstanceTypes": types}
        return parse_config(body, tmp_path)

    return configure


@pytest.fixture
def driver_of(configure):
    return lambda *hosts: open_driver(configure(*hosts), "lab")


@pytest.fixture
def order(configure):
    types = configure().types
    return lambda name="big", tags=OURS: Order(types[name], tags, secrets.token_hex(8), "", "")


async def test_each_host_is_leased_once_and_only_for_its_type(driver_of, order, tmp_path):
    driver = driver_of(host(), host("Node2.invalid:22", Type="small", Directory="~/work"))
    assert driver.stock() == {"big": 1, "small": 1}
    first = order()
    big = await driver.create(first)
    assert await driver.create(first) == big
    with pytest.raises(NoCapacity):
        await driver.create(order())
    small = await driver.create(order("small"))
    assert small.id.startswith("node2.invalid-")
    assert (big.endpoint.port, small.endpoint.port) == (2200, 22)
    assert small.endpoint.directory.startswith("./work/node2.invalid-")
    assert small.endpoint.known_hosts == tmp_path / "hosts"


async def test_a_directory_belongs_to_one_host_and_one_instance_set(driver_of, order):
    driver = driver_of(host(), host("node1.invalid:22"), host("node2.invalid"))

    async def directories(tags):
        made = [await driver.create(order(tags=tags)) for _ in range(3)]
        for instance in made:
            await driver.destroy(instance.id)
        return [instance.endpoint.directory for instance in made]

    ours = await directories(OURS)
    assert await directories(OURS | {"Other": "tag"}) == ours
    assert len({*ours, *await directories({"ArvadosInstanceSetID": "theirs"})}) == 6


@pytest.mark.parametrize(
    "changed",
    [host("node2.invalid"), host(User="other"), host(Directory="/x"), host(Type="small")],
)
async def test_a_lease_outlives_its_place_in_the_config(driver_of, order, changed):
    made = await driver_of(host()).create(order())
    driver = driver_of(changed)
    [listed] = await driver.instances(OURS)
    assert (listed.id, listed.provider_type, listed.endpoint) == (made.id, "", made.endpoint)
    if changed["Address"] == made.endpoint.host:
        with pytest.raises(NoCapacity):
            await driver.create(order(changed["Type"]))


async def test_a_mended_python_applies_to_the_lease_at_once(driver_of, order):
    made = await driver_of(host()).create(order())
    found = await driver_of(host(Python="/opt/python")).lookup(made.id)
    assert (found.provider_type, found.endpoint.python) == ("big", "/opt/python")


async def test_a_damaged_lease_is_never_reported_gone(driver_of, order, tmp_path):
    made = await driver_of(host()).create(order())
    (tmp_path / f"state/static/lab/{made.id}.json").write_text("{")
    with pytest.raises(CloudError, match=rf"{made.id}\.json is damaged"):
        await driver_of(host()).lookup(made.id)


async def test_a_write_that_fails_late_does_not_free_the_host(driver_of, order, monkeypatch):
    driver, write = driver_of(host()), write_durably

    def write_and_fail(path, data):
        write(path, data)
        raise OSError("fsync failed")

    monkeypatch.setattr("dispatcher.drivers.static.driver.write_durably", write_and_fail)
    with pytest.raises(CloudError, match="cannot lease a host: fsync failed"):
        await driver.create(order())
    with pytest.raises(NoCapacity):
        await driver.create(order())


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        (host("NODE1.invalid:2200"), "Address: repeats that of Hosts[0]"),
        (host("-oProxyCommand=x"), "Address: must be HOST or HOST:PORT"),
        (host("b", Type=None), "Type: must be one of the InstanceTypes"),
        (host("b", Type="smal"), "did you mean small?"),
        (host("b", User="a b"), "User: must be the name of a user"),
        (host("b", Directory="$HOME/x"), "Directory: must be a path on the host"),
        (host("b", Pyton="x"), "did you mean Python?"),
        ("node2", "Hosts[1]: must be a mapping"),
    ],
)
def test_refused(configure, second, problem):
    with pytest.raises(InvalidInput, match=re.escape(problem)):
        check_drivers(configure(host(), second))
