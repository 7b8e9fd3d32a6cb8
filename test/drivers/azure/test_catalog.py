import pytest

from dispatcher.drivers.protocol import Product
from dispatcher.model.instance_type import Gpu

pytestmark = pytest.mark.real


def sku(name, restrictions=(), kind="virtualMachines", **capabilities):
    has = {"vCPUs": 2, "MemoryGB": 8, "LowPriorityCapable": True, **capabilities}
    return {
        "resourceType": kind,
        "name": name,
        "locationInfo": [{"location": "westeurope", "zones": ["1", "2"]}],
        "capabilities": [{"name": key, "value": str(value)} for key, value in has.items()],
        "restrictions": list(restrictions),
    }


def price(amount, meter="D2s v5", product="Virtual Machines Dsv5 Series", since="2024"):
    return {
        "armSkuName": "Standard_D2s_v5",
        "skuName": meter,
        "productName": product,
        "retailPrice": amount,
        "unitOfMeasure": "1 Hour",
        "effectiveStartDate": f"{since}-01-01T00:00:00Z",
    }


async def test_the_catalog_has_what_we_may_buy_at_linux_prices(azure, connect):
    azure.skus = [
        sku("Standard_D2s_v5"),
        sku("Standard_D2pds_v5", CpuArchitectureType="Arm64", MaxResourceVolumeMB=1024),
        sku("Standard_NC4as_T4_v3", GPUs=1, vCPUs=8, vCPUsAvailable=4, MemoryGB=0.5),
        sku("Standard_M8ms", [{"type": "Location"}]),
        sku("Standard_F2s_v2", [{"type": "Zone", "restrictionInfo": {"zones": ["1"]}}]),
        sku("Premium_LRS", kind="disks"),
    ]
    azure.prices = [
        price(0.1),
        price(0.5, since="2020"),
        price(0.02, "D2s v5 Spot"),
        price(0.03, "D2s v5 Low Priority"),
        price(0.2, product="Virtual Machines Dsv5 Series Windows"),
        price(0.3, product="Dsv5 Series Cloud Services"),
    ]
    assert await connect(Zones="1").catalog() == [
        Product("Standard_D2s_v5", 2, 2**33, 0.1, 0.02),
        Product("Standard_D2pds_v5", 2, 2**33, None, arch="arm64", included_scratch_bytes=2**30),
        Product("Standard_NC4as_T4_v3", 4, 2**29, None, gpu=Gpu("cuda", "", "", 1, model="T4")),
    ]


async def test_prices_that_cannot_be_read_name_their_key_and_may_be_skipped(azure, connect):
    azure.skus = [sku("Standard_D2s_v5")]
    [unpriced] = await connect(PricesURL=f"{azure.server.url}/elsewhere").catalog()
    assert unpriced.price is None and "check PricesURL" in unpriced.price_errors[0]
    assert [product.price for product in await connect(PricesURL="").catalog()] == [None]
