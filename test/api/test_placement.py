import pytest

from dispatcher.api.tes.documents import NewTask
from dispatcher.api.tes.specs import spec_of
from dispatcher.config.load import parse_config
from dispatcher.config.sections.tes import TesSettings
from dispatcher.model.errors import InvalidInput
from test.api.conftest import CONTAINERS, gated, make_config, serving
from test.support.polling import eventually

CAPACITY = "/api/v1/capacity"
TRUE = {"command": ["true"]}


async def test_capacity_counts_and_plans_and_reserves_nothing(api, tmp_path):
    empty = await api.json(CAPACITY, params={"vcpus": "0.5", "ram": "256MiB"})
    assert (empty["now"], empty["workers"], empty["allowed"]) == (0, [], None)
    assert empty["buyable"] == {
        "copies": 4,
        "price": 0.5,
        "limit": "MaxInstances (1) is reached",
        "items": [{"instance_type": "small", "instances": 1, "copies_each": 4, "price_each": 0.5}],
    }
    [new] = (await api.json(CAPACITY, params={"copies": 2}))["plan"]
    assert (new["state"], new["copies"], new["added_price"]) == ("new", 2, 0.5)
    assert not (await api.json("/api/v1/instances"))["items"]

    running = await api.running(gated(tmp_path / "gate") | {"name": "web"})
    for _ in range(2):
        busy = await api.json(CAPACITY, params={"name": "web", "strategy": "FILL", "copies": 2})
        [worker], [share] = busy["workers"], busy["plan"]
        assert (busy["now"], busy["buyable"]["copies"], worker["present"]) == (1, 0, 1)
        assert (share["instance"], share["copies"]) == (running["instance"], 1)


async def test_a_submission_is_placed_whole_or_refused(api):
    [error] = await api.errors(409, "POST", CONTAINERS, json=[TRUE] * 3, params="strategy=auto")
    assert "asks for 3, and 2 would fit" in error
    assert (await api.json(CONTAINERS))["total"] == 0
    copies = await api.submit(TRUE | {"requires": {"ARCH": "x86_64"}}, params={"copies": 2})
    assert [copy["requires"] for copy in copies] == [{"arch": "x86_64"}] * 2

    async def reasons():
        page = await api.json(CONTAINERS, params={"state": "Complete"})
        return page["total"] == 2 and {c["attempts"][0]["reason"] for c in page["items"]}

    assert await eventually(reasons) == {"its submission's strategy chose it"}


async def test_what_cannot_be_planned_is_named(api):
    for body, query, problem in [
        (TRUE, "strategy=spread", "strategy: must be 'auto'"),
        (TRUE, "node_limit=2", "node_limit: means nothing"),
        (TRUE, "copies=100001", "copies: is more than the limit"),
        (TRUE, "copies=2&max_running=1", "max_running: cannot"),
        (TRUE | {"priority": 0}, "copies=2", "priority: a strategy starts"),
        (TRUE | {"stdin": True}, "copies=2", "stdin: can go to one"),
        ([TRUE, TRUE], "strategy=each", "strategy: each copies one container"),
        ([TRUE, TRUE | {"vcpus": 2}], "strategy=auto", "[1]: a strategy needs all"),
        (TRUE | {"requires": {"a b": "c"}}, "", "requires: 'a b' is no label"),
    ]:
        [error] = await api.errors(400, "POST", CONTAINERS, json=body, params=query)
        assert error.startswith(problem)
    [error] = await api.errors(409, "GET", CAPACITY, params={"requires": "arch=arm64"})
    assert error.endswith("arch=arm64, which no instance type has; on offer: amd64")


async def test_users_ask_for_themselves(tmp_path):
    token = "annsOwnLongRandomToken0123456789abcdef"
    async with serving(
        make_config(tmp_path, Users={"ann": {"Token": token, "MaxVCPUs": 1}})
    ) as api:
        assert (await api.json(CAPACITY, token=token))["allowed"] == 1
        assert (await api.json(CAPACITY, params={"user": "ann"}))["allowed"] == 1
        await api.errors(403, "GET", CAPACITY, token=token, params={"user": "admin"})


async def test_an_environment_gives_the_shape(tmp_path):
    async with serving(make_config(tmp_path, Environments={"wide": {"VCPUs": 2}})) as api:
        for query, copies in [("environment=wide", 1), ("vcpus=0.6&cpu_bind=true", 2)]:
            assert (await api.json(CAPACITY, params=query))["buyable"]["copies"] == copies


def test_a_tes_task_can_require_labels():
    task = {
        "executors": [{"image": "alpine", "command": ["true"]}],
        "resources": {"backend_parameters": {"Requires": "gpu_model=A100,H100; arch=amd64"}},
    }
    spec = spec_of(NewTask.model_validate(task), "admin", TesSettings())
    assert spec.requires == (("arch", "amd64"), ("gpu_model", "A100,H100"))


@pytest.mark.parametrize(
    ("labels", "problem"),
    [({"Arch": "arm64"}, "follows from the type's Arch"), ({"zone": "a,b"}, "has a comma")],
)
def test_a_label_that_would_mislead_is_refused(tmp_path, labels, problem):
    types = {"a": {"VCPUs": 1, "RAM": "1GiB", "Labels": labels}}
    with pytest.raises(InvalidInput, match=f"InstanceTypes.a.Labels: .*{problem}"):
        parse_config({"InstanceTypes": types}, tmp_path)
