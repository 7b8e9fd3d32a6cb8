import socket
from dataclasses import replace

import pytest

from dispatcher.drivers import retries
from dispatcher.drivers.ec2 import driver
from dispatcher.drivers.protocol import CloudError, NoCapacity, OverQuota, RateLimited, Refused
from test.drivers.ec2.proxy import HANG_UP, SUBNET

pytestmark = pytest.mark.real
RUN = "RunInstances"
SOLD_OUT = (RUN, "InsufficientInstanceCapacity", "No capacity in this zone.", 500)


async def failure(call):
    with pytest.raises(CloudError) as raised:
        await call
    return raised.value


async def test_each_error_has_its_class_and_costs_one_request(open_shop, proxy, account):
    shop = open_shop({"SubnetID": account.subnets[0]})
    for code, message, status, expected in [
        ("InsufficientInstanceCapacity", "", 500, NoCapacity),
        ("UnfulfillableCapacity", "", 400, NoCapacity),
        ("SpotMaxPriceTooLow", "", 400, NoCapacity),
        ("Unsupported", "Your requested instance type is not in this zone", 400, NoCapacity),
        ("Unsupported", "The requested configuration is not supported", 400, Refused),
        ("InstanceLimitExceeded", "", 400, OverQuota),
        ("VolumeLimitExceeded", "", 400, OverQuota),
        ("InsufficientFreeAddressesInSubnet", "", 400, OverQuota),
        ("RequestLimitExceeded", "", 503, RateLimited),
        ("UnauthorizedOperation", "", 403, Refused),
        ("InternalError", "", 500, CloudError),
        ("Unavailable", "", 503, CloudError),
    ]:
        proxy.faults.clear()
        proxy.requests.clear()
        proxy.fail(RUN, code, message, status)
        error = await failure(shop.buy())
        assert (type(error), len(proxy.sent(RUN))) == (expected, 1), code
        assert code in str(error)


async def test_a_sold_out_zone_goes_last_until_it_has_cooled(shop, proxy, account, monkeypatch):
    first, second = account.subnets
    proxy.fail(*SOLD_OUT, when={SUBNET: first})
    await shop.buy()
    await shop.buy()
    proxy.faults.clear()
    monkeypatch.setattr(retries, "COOL_OFF_S", 0)
    await shop.buy()
    assert [sent[SUBNET] for sent in proxy.sent(RUN)] == [first, second, second, first]


async def test_a_spot_shortage_does_not_touch_on_demand(shop, proxy, account):
    first, second = account.subnets
    proxy.fail(*SOLD_OUT, when={SUBNET: first, "InstanceMarketOptions.MarketType": "spot"})
    await shop.buy("spot")
    await shop.buy("small")
    assert [sent[SUBNET] for sent in proxy.sent(RUN)] == [first, second, first]


async def test_a_shortage_is_reported_before_a_wrong_subnet(open_shop, proxy, account):
    proxy.fail(*SOLD_OUT, when={SUBNET: account.subnets[0]})
    shop = open_shop({"SubnetID": ["subnet-0a", account.subnets[0], "subnet-0b"]})
    assert type(await failure(shop.buy())) is NoCapacity
    assert len(proxy.sent(RUN)) == 3


@pytest.mark.parametrize(
    ("code", "name"), [("VcpuLimitExceeded", "small"), ("MaxSpotInstanceCountExceeded", "spot")]
)
async def test_a_vcpu_quota_covers_its_own_group(shop, proxy, code, name):
    proxy.fail(RUN, code)
    scope, kind = (await failure(shop.buy(name))).scope, shop.config.types[name]
    assert scope(replace(kind, provider_type="c6i.large"))
    assert not scope(replace(kind, provider_type="g5.xlarge"))
    assert not scope(replace(kind, preemptible=not kind.preemptible))
    assert len(proxy.sent(RUN)) == 1


async def test_throttling_passes_on_the_stated_wait(shop, proxy):
    proxy.fail("DescribeInstances", "RequestLimitExceeded", "", 503, headers={"Retry-After": 7})
    assert (await failure(shop.listing())).retry_after_s == 7
    assert len(proxy.requests) == 1


async def test_a_create_with_no_answer_is_in_doubt_and_tries_no_other_zone(shop, proxy):
    proxy.fail(RUN, "", status=HANG_UP)
    assert type(await failure(shop.buy())) is CloudError
    assert len(await shop.listing()) == len(proxy.sent(RUN)) == 1


async def test_a_failure_before_the_create_call_is_a_refusal(shop, proxy):
    proxy.fail("DescribeImages", "InternalError", status=500)
    assert type(await failure(shop.buy())) is Refused
    proxy.faults.clear()
    await shop.buy()


async def test_an_endpoint_that_is_down_is_a_refusal(open_shop):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        shop = open_shop({"Endpoint": f"http://127.0.0.1:{deaf.getsockname()[1]}"})
        with pytest.raises(Refused, match=r"cannot be reached.*Endpoint"):
            await shop.listing()


async def test_not_found_just_after_launch_is_no_proof_of_a_destroy(shop, proxy, monkeypatch):
    new = await shop.buy()
    monkeypatch.setattr(driver, "LAG_S", 0)
    old = await shop.buy()
    for action in ("DescribeInstances", "TerminateInstances"):
        proxy.fail(action, "InvalidInstanceID.NotFound")
    assert await shop.driver.lookup(new.id) is None
    assert "not yet know" in str(await failure(shop.driver.destroy(new.id)))
    await shop.driver.destroy(old.id)


async def test_not_found_just_after_an_accepted_destroy_is_lag(shop, proxy, monkeypatch):
    made = await shop.buy()
    await shop.driver.destroy(made.id)
    proxy.fail("DescribeInstances", "InvalidInstanceID.NotFound")
    assert "not yet show" in str(await failure(shop.driver.lookup(made.id)))
    monkeypatch.setattr(driver, "LAG_S", 0)
    assert await shop.driver.lookup(made.id) is None


async def test_a_denied_destroy_fails_only_if_the_instance_exists(shop, proxy):
    made = await shop.buy()
    message = "You are not authorized. Encoded authorization failure message: x7Zq"
    proxy.fail("TerminateInstances", "UnauthorizedOperation", message, 403)
    text = str(await failure(shop.driver.destroy(made.id)))
    assert "IAM policy" in text and "x7Zq" not in text
    await shop.driver.destroy("i-00000000000000000")


async def test_a_listing_that_breaks_off_is_no_listing(shop, proxy):
    await shop.buy()
    await shop.buy()
    proxy.page_size = 1

    def break_off(request, body):
        proxy.fail("DescribeInstances", "InternalError", status=500)
        return body

    proxy.on_reply = break_off
    assert "InternalError" in str(await failure(shop.listing()))


@pytest.mark.parametrize(
    ("parameters", "cloud", "expected"),
    [
        ({}, {"ImageID": "resolve:ssm:/none"}, "ParameterNotFound.*check ImageID"),
        ({"Region": ""}, {}, "set DriverParameters.Region"),
        (
            {"AccessKeyID": "", "SecretAccessKey": "", "Profile": "x"},
            {},
            "ProfileNotFound.*Profile",
        ),
    ],
)
async def test_a_wrong_setting_is_named(open_shop, parameters, cloud, expected):
    with pytest.raises(Refused, match=expected):
        await open_shop(parameters, **cloud).buy()


async def test_a_code_that_many_faults_share_is_told_apart_by_its_message(shop, proxy):
    for message, key in [
        ("Value (x) for parameter iamInstanceProfile.name is invalid", "IAMInstanceProfile"),
        ("Security group sg-1 and subnet subnet-1 belong to different networks", "GroupIDs"),
        ("The architecture 'arm64' of the specified instance type does not match", "ImageID"),
        ("Invalid value 'm5.huge' for InstanceType.", "ProviderType"),
    ]:
        proxy.faults.clear()
        proxy.fail(RUN, "InvalidParameterValue", message)
        assert key in str(await failure(shop.buy())).rpartition("): ")[2]
