import pytest

from dispatcher.config.dump import dump_config
from dispatcher.config.load import parse_config
from dispatcher.model.errors import InvalidInput
from test.api.conftest import CONTAINERS, HELD, TOKEN, make_config, serving
from test.support.polling import eventually

ENVIRONMENTS = "/api/v1/environments"
TOOL = {"VCPUs": 1.5, "RAM": "512MiB", "Image": "127.0.0.1:1/tool:1", "Network": "none"}


async def filled(api):
    async def look():
        [item] = (await api.json(ENVIRONMENTS))["items"]
        return item if item["ready"] == item["warm"] else None

    return await eventually(look)


async def test_an_environment_reads_back_as_written_and_gives_its_settings(tmp_path):
    config = make_config(tmp_path, Environments={"tool": TOOL})
    dumped = {"Dispatch": {"Environments": dump_config(config)["Dispatch"]["Environments"]}}
    assert parse_config(dumped, tmp_path).dispatch.environments == config.dispatch.environments
    written = {"vcpus": 1.5, "ram": 2**29, "image": TOOL["Image"], "network": "none"}
    async with serving(config) as api:
        [shown] = (await api.json(ENVIRONMENTS))["items"]
        assert (written | {"name": "tool", "warm": 0, "healthy": True}).items() <= shown.items()
        [container] = await api.submit(HELD | {"environment": "tool", "ram": "512MiB"})
        assert (written | {"environment": "tool"}).items() <= container.items()
        bad = [HELD | {"environment": "tol"}, HELD | {"environment": "tool", "vcpus": 2}]
        unknown, clash = await api.errors(400, "POST", CONTAINERS, json=bad)
        assert unknown.startswith("[0].environment: 'tol' is not in") and "tool" in unknown
        assert clash.startswith("[1].vcpus: is set by the environment tool")


async def test_a_pool_shows_in_the_api_the_metrics_the_health_and_the_cost(tmp_path):
    quick = {"Warm": 2, "MinReady": 1}
    async with serving(make_config(tmp_path, Environments={"quick": quick})) as api:
        assert (await filled(api))["shortfall"] is None
        metrics = (await api.read("/metrics")).decode()
        assert 'crunch_dispatch_warm_slots_ready{environment="quick"} 2' in metrics
        assert (await api.json("/api/v1/cost"))["warm"] > 0
        container = await api.running({"environment": "quick", "command": ["sleep", "60"]})
        assert "kept warm" in container["attempts"][0]["reason"]
        error = (await api.json("/_health/ping"))["error"]
        assert error == "environment quick: 1 of 2 slots are warm: MaxInstances (1) is reached"


@pytest.mark.parametrize(
    ("dispatch", "problem"),
    [
        ({"Environments": {"a b": {}}}, "the key must be up to 63"),
        ({"Environments": {"a": {"RAM": 512}}}, "Environments.a.RAM: must be from 1MiB"),
        ({"Environments": {"a": {"Warm": -1}}}, "Environments.a.Warm"),
        ({"Environments": {"a": {"Image": "Tool"}}}, "Environments.a.Image"),
        ({"Environments": {"a": {}}, "Queue": "arvados"}, "cannot be used with the Arvados queue"),
    ],
)
def test_a_bad_environment_is_refused(tmp_path, dispatch, problem):
    with pytest.raises(InvalidInput, match=problem):
        make_config(tmp_path, **dispatch)


@pytest.mark.real
async def test_the_image_is_pulled_ahead_and_a_moved_tag_changes_nothing(
    tmp_path, engine, registry
):
    name = f"warm/{engine.name}:1"
    image = registry.push(name, files={"version": b"first"})
    pinned = f"{image}@{registry.digests[image]}"
    body = {
        "ManagementToken": TOKEN,
        "Dispatch": {
            "Listen": "127.0.0.1:0",
            "StateDir": "state",
            "EngineEnvironment": engine.environment,
            "Environments": {"quick": {"Image": image, "Network": "none", "Warm": 1}},
        },
        "Containers": {"RuntimeEngine": engine.name, "CloudVMs": {"MaxInstances": 1}},
        "InstanceTypes": {"small": {"VCPUs": 1, "RAM": "4GiB"}},
    }
    async with serving(parse_config(body, tmp_path)) as api:
        assert (await filled(api))["pinned_image"] == pinned
        registry.push(name, files={"version": b"second"})
        if engine.name != "apptainer":
            engine.run("pull", *["--tls-verify=false"] * (engine.name == "podman"), image)
        done = await api.finished({"environment": "quick", "command": ["cat", "/version"]})
        assert await api.read(f"{CONTAINERS}/{done['uuid']}/logs/stdout") == b"first"
        assert pinned.endswith(done["attempts"][0]["image_digest"])
