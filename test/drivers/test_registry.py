import re
import sys
from pathlib import Path

import pytest

from dispatcher.config.dump import MASK, dump_config
from dispatcher.config.load import load_config, parse_config
from dispatcher.drivers.registry import check_drivers, open_driver, public_parameters, setup_of
from dispatcher.model.errors import InvalidInput
from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.service import Service
from dispatcher.worker.tags import TagScheme, token_of
from test.support.daemon import cli

MANUAL = Path(__file__).parents[2] / "docs/clouds/drivers.md"
TYPES = {"small": {"VCPUs": 1, "RAM": "1GiB"}}
NIMBUS = {"Region": "north", "APIKey": "hunter2"}


def configured(driver, parameters=None, **cloud):
    cloud |= {"Driver": driver, "DriverParameters": parameters}
    return parse_config({"Dispatch": {"Clouds": {"sky": cloud}}, "InstanceTypes": TYPES}, Path())


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The manual's example, installed."""
    info, package = tmp_path / "crunch_nimbus-1.0.dist-info", tmp_path / "crunch_nimbus"
    info.mkdir()
    package.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: crunch-nimbus\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[crunch_dispatch.drivers]\nNimbus = crunch_nimbus.plugin\nstatic = crunch_nimbus.plugin\n"
    )
    (package / "plugin.py").write_text(
        re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1]
    )
    (package / "driver.py").write_text("def NimbusDriver(parameters): return parameters.region")
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    for name in [name for name in sys.modules if name.startswith("crunch_nimbus")]:
        del sys.modules[name]


def test_another_package_adds_a_driver_but_replaces_none(package):
    check_drivers(configured("nimbus", NIMBUS))
    assert open_driver(configured("nimbus", NIMBUS), "sky") == "north"
    assert open_driver(configured("static"), "sky").stock() == {}
    with pytest.raises(InvalidInput, match=r"sky\.DriverParameters\.Region: is required"):
        check_drivers(configured("nimbus"))


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("driver.py", "import nimbus_sdk", "module nimbus_sdk; see what the package crunch-nimbus"),
        ("plugin.py", "1 / 0", "cannot load crunch_nimbus.plugin: ZeroDivisionError"),
        ("plugin.py", "", "lacks `check` or `open`"),
    ],
)
def test_a_broken_package_is_named(package, file, text, problem):
    (package / file).write_text(text)
    with pytest.raises(InvalidInput, match=problem):
        open_driver(configured("nimbus", NIMBUS), "sky")


def test_a_missing_extra_names_the_pip_install(monkeypatch):
    def lacks_its_sdk(setup):
        raise ModuleNotFoundError(name="boto3")

    monkeypatch.setattr("dispatcher.drivers.ec2.plugin.open", lacks_its_sdk)
    with pytest.raises(InvalidInput, match=re.escape("pip install 'crunch-dispatch[ec2]'")):
        open_driver(configured("ec2"), "sky")


def dumped(config):
    return dump_config(config, public_parameters)["Dispatch"]["Clouds"]["sky"]["DriverParameters"]


def test_the_dump_shows_only_parameters_that_are_known_not_to_be_secret(package):
    given = NIMBUS | {"ApiKey": "hunter2"}
    assert dumped(configured("nimbus", given)) == {
        "Region": "north",
        "APIKey": MASK,
        "ApiKey": MASK,
    }
    assert dumped(configured("unknown", given)) == dict.fromkeys(given, MASK)
    host = {"Address": "node1", "User": "crunch"}
    assert dumped(configured("static", {"Hosts": [host]})) == {"Hosts": [host]}
    assert dumped(configured("static", {"Hosts": [host | {"Password": "x"}]})) == {"Hosts": MASK}


@pytest.mark.parametrize(
    ("driver", "key"),
    [
        ("ec2", "SecretAccessKey"),
        ("azure", "ClientSecret"),
        ("openstack", "Password"),
        ("openstack", "ApplicationCredentialSecret"),
    ],
)
def test_the_dump_masks_each_clouds_credentials(driver, key):
    assert dumped(configured(driver, {key: "hunter2"})) == {key: MASK}


def test_the_sample_tags_are_as_long_as_the_pools():
    config = configured("static", TagKeyPrefix="Lab", ResourceTags={"Team": "x"})
    record = InstanceRecord(token_of("secret"), "sky", "small", 0, 0, intent=Intent.DRAIN)
    real = {"Team": "x", **TagScheme("Lab", "f" * 32).at_create(record, "secret")}
    sample = setup_of(config, "sky").tags
    assert {key: len(sample[key]) for key in sample} == {key: len(real[key]) for key in real}


def test_config_check_names_the_line_of_each_clouds_problem(tmp_path):
    (tmp_path / "c.yml").write_text("""Dispatch:
  Clouds:
    a:
      Driver: loopbak
    b:
      Driver: static
      DriverParameters:
        Hosts:
          - {Address: node1, User: crunch}
          - {Address: node2}
""")
    result = cli("config", "check", "--config", "c.yml", cwd=tmp_path, text=True)
    assert result.returncode != 0
    assert "c.yml:4: Dispatch.Clouds.a.Driver: there is no driver 'loopbak'; did" in result.stderr
    assert "c.yml:10: Dispatch.Clouds.b.DriverParameters.Hosts[1].User: is req" in result.stderr


async def test_only_serve_needs_types(tmp_path):
    (tmp_path / "c.yml").write_text("Containers: {CloudVMs: {Driver: static}}")
    config = load_config(tmp_path / "c.yml")
    check_drivers(config)
    with pytest.raises(InvalidInput, match="InstanceTypes: is empty"):
        await Service(config).__aenter__()


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (configured("statik"), "no driver 'statik'"),
        (configured("static", {"KnownHosts": "other"}), "sky.DriverParameters: a change needs a"),
        (parse_config({}, Path()), "Dispatch.Clouds.sky: adding or dropping a cloud needs a"),
    ],
)
def test_a_reload_is_refused(new, problem):
    with pytest.raises(InvalidInput, match=problem):
        Service(configured("static")).reconfigure(new)
