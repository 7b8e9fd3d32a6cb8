import json

import pytest

from dispatcher.config.load import load_config
from dispatcher.service.catalog import CatalogFilter
from test.cli.clouds.moody_cloud import GIB, PRODUCTS
from test.drivers.end_to_end import run


def test_what_it_writes_loads_as_the_same_types(account):
    config, output = account.folder / "new.yml", account.folder / "types.yml"
    config.write_text("Containers: {CloudVMs: {Driver: moody}}\n")
    result = run("catalog", "--config", config, "--spot", "--output", output)
    assert result.returncode == 0 and not result.stdout
    assert "m7i.xlarge.preemptible" in result.stderr and "is unknown" in result.stderr
    assert output.read_text().count("# Price: unknown") == 4
    config.write_text(config.read_text() + output.read_text())
    assert run("config", "check", "--config", config).returncode == 0
    types = load_config(config).types
    for product in PRODUCTS:
        kind, twin = types[product.provider_type], types[f"{product.provider_type}.preemptible"]
        for fact in (
            "provider_type",
            "vcpus",
            "ram_bytes",
            "arch",
            "included_scratch_bytes",
            "gpu",
        ):
            assert getattr(kind, fact) == getattr(twin, fact) == getattr(product, fact)
        assert (kind.price, kind.preemptible) == (product.price or 0, False)
        assert (twin.price, twin.preemptible) == (product.spot_price or 0, True)


def test_types_of_several_clouds_keep_apart(account):
    account.configure(a={}, b={})
    result = account.run("catalog", "--json", "--family", "c7g,m7i", "--max-ram", "4GiB")
    types = json.loads(result.stdout)["InstanceTypes"]
    assert {name: entry["Cloud"] for name, entry in types.items()} == {
        "a.c7g.large": "a",
        "b.c7g.large": "b",
    }


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        (CatalogFilter(["M7I"]), ["m7i.large", "m7i.xlarge"]),
        (CatalogFilter(["m7i*"], max_vcpus=2), ["m7i.large", "m7i-flex.large"]),
        (CatalogFilter(["nc*_v3"]), ["Standard_NC4as_T4_v3"]),
        (CatalogFilter(arch="arm64"), ["c7g.large"]),
        (CatalogFilter(min_ram=16 * GIB, max_gpus=0), ["m7i.xlarge"]),
        (CatalogFilter(min_vcpus=4, min_gpus=1), ["Standard_NC4as_T4_v3"]),
    ],
)
def test_filters(wanted, names):
    assert [product.provider_type for product in PRODUCTS if wanted.admits(product)] == names


def test_failures_overwrite_nothing(account):
    output = account.folder / "types.yml"
    output.write_text("kept")
    result = account.run("catalog", "--family", "z9", "--output", output)
    assert result.returncode == 1 and "on offer: m7i.large" in result.stderr
    assert output.read_text() == "kept"
    assert account.run("catalog", "--output", account.config).returncode == 2
    assert "loopback has no catalog; write its InstanceTypes by hand" in run("catalog").stderr


def test_types_are_printed_though_their_prices_cannot_be_read(account):
    account.configure(a={"PriceOutages": 1})
    result = account.run("catalog")
    assert result.returncode == 0 and result.stdout.count("# Price: unknown") == len(PRODUCTS)
    assert result.stderr.count("warning: cloud a: no price list") == 1
