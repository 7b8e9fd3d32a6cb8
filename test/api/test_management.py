import re

from prometheus_client.parser import text_string_to_metric_families

from dispatcher.api.monitoring.exposition import as_json, as_text
from dispatcher.model.stats import Family, Samples
from dispatcher.scheduler.view import SchedulerView
from test.api.conftest import CONTAINERS, DISPATCH, HELD, gated
from test.support.polling import eventually

GENERIC_METRICS = {
    "arvados_version_running": "gauge",
    "arvados_max_active_request_age_seconds": "gauge",
    "request_duration_seconds": "summary",
    "time_to_status_seconds": "summary",
}
METRICS = {
    "gauge": """instances_total instances_price vcpus_total memory_bytes_total containers_running
        containers_allocated_not_started containers_not_allocated_over_quota at_quota
        containers_longest_wait_time_seconds probe_age_seconds_max probe_age_seconds_median
        last_503_time max_concurrent_containers queue_entries""",
    "counter": "boot_outcomes instances_disappeared driver_operations",
    "summary": """instances_time_to_ssh_seconds instances_time_to_ready_for_container_seconds
        instances_time_from_shutdown_request_to_disappearance_seconds
        containers_time_from_queue_to_crunch_run_seconds instances_run_probe_duration_seconds""",
}


async def test_an_empty_dispatcher(api):
    for path in (f"{DISPATCH}/instances", f"/{DISPATCH}/instances", f"{DISPATCH}/containers"):
        assert await api.json(path) == {"items": []}
    for action in ("hold", "drain", "run", "kill"):
        path = f"{DISPATCH}/instances/{action}"
        await api.errors(400, "POST", path)
        await api.errors(404, "POST", path, data={"instance_id": "none"})
        await api.errors(405, "GET", path)
    await api.errors(400, "POST", f"{DISPATCH}/containers/kill")
    await api.errors(404, "GET", f"{DISPATCH}/container?container_uuid=none")


async def test_hold_an_instance_and_kill_its_container(api, tmp_path):
    [held] = await api.submit(HELD)
    running = await api.running(gated(tmp_path / "never"))
    uuid, instance = running["uuid"], running["instance"]
    entries = (await api.json(f"{DISPATCH}/containers"))["items"]
    assert [entry["container"]["uuid"] for entry in entries] == [uuid, held["uuid"]]
    entry = await api.json(f"{DISPATCH}/container?container_uuid={uuid}")
    assert (entry["container"]["state"], entry["scheduling_status"]) == ("Running", "")
    assert entry["instance_resources"]["RAM"] == (2**30 + 256 * 2**20) * 100 // 95
    assert [kind["ProviderType"] for kind in entry["instance_types"]] == ["small"]
    [worker] = (await api.json(f"{DISPATCH}/instances"))["items"]
    assert (worker["instance"], worker["running_container_uuids"]) == (instance, [uuid])

    assert await api.read(f"{DISPATCH}/instances/hold?instance_id={instance}", "POST") == b""
    kill = f"{DISPATCH}/containers/kill"
    await api.errors(404, "POST", kill, data={"container_uuid": held["uuid"]})
    await api.read(kill, "POST", data={"container_uuid": uuid, "reason": "too slow"})
    ended = await api.json(f"{CONTAINERS}/{uuid}?wait=60")
    assert ended["state"] == "Cancelled" and "too slow" in ended["message"]

    async def is_held():
        return (await api.json("/api/v1/instances"))["items"][0]["state"] == "hold"

    await eventually(is_held)
    [worker] = (await api.json(f"{DISPATCH}/instances"))["items"]
    assert (worker["worker_state"], worker["idle_behavior"]) == ("idle", "hold")


async def test_neighbours_in_the_listing_keep_what_is_their_own(api):
    changes = [{}, {}, {"ram": "2GiB"}, {"ram": "2GiB", "image": "alpine"}, {}]
    made = await api.submit([HELD | change for change in changes]) + await api.submit(HELD)
    entries = [e["container"] for e in (await api.json(f"{DISPATCH}/containers"))["items"]]
    assert [
        (e["uuid"], e["runtime_constraints"]["ram"], e["container_image"], e["created_at"])
        for e in entries
    ] == [(c["uuid"], c["ram"], c["image"] or "", c["created_at"]) for c in made]


async def test_health_reports_the_schedulers_problems(api, monkeypatch):
    assert await api.json("/_health/ping") == {"health": "OK"}
    monkeypatch.setattr(SchedulerView, "problems", lambda self: ["one", "two"])
    assert await api.json("/_health/ping") == {"health": "ERROR", "error": "one; two"}


async def test_metrics_have_the_names_and_values_that_arvados_gives(api, tmp_path):
    await api.running(gated(tmp_path / "never"))
    text = (await api.read("/metrics")).decode()
    expected = GENERIC_METRICS | {
        f"arvados_dispatchcloud_{name}": kind
        for kind, names in METRICS.items()
        for name in names.split()
    }
    kinds = dict(re.findall(r"# TYPE (\S+) (\S+)", text))
    assert {f["name"]: f["type"].lower() for f in await api.json("/metrics.json")} == kinds
    assert {n: kind for n, kind in kinds.items() if not n.startswith("crunch_")} == expected
    for line in [
        'instances_total{category="inuse",instance_type="small"} 1.0',
        'instances_total{category="idle",instance_type="small"} 0.0',
        'instances_price{category="inuse"} 0.5',
        'queue_entries{state="Running",instance_type="small"} 1.0',
        'boot_outcomes{outcome="success"} 1.0',
        'boot_outcomes{outcome="failure"} 0.0',
        'driver_operations{operation="Create",error="0"} 1.0',
        "containers_running 1.0",
        "containers_time_from_queue_to_crunch_run_seconds_count 1.0",
        'instances_time_from_shutdown_request_to_disappearance_seconds{quantile="0.5"} NaN',
    ]:
        assert f"arvados_dispatchcloud_{line}" in text.splitlines()


def test_quantiles_and_odd_labels_survive_both_formats():
    samples, label = Samples(), 'a"b\\c\nd'
    for value in range(100, 0, -1):
        samples.observe(value)
    families = [Family("wait", "summary", "Help.", ("kind",), {(label,): samples})]
    [parsed] = text_string_to_metric_families(as_text(families))
    assert [sample.value for sample in parsed.samples] == [50, 90, 95, 99, 5050, 100]
    assert {sample.labels["kind"] for sample in parsed.samples} == {label}
    [metric] = as_json(families)[0]["metric"]
    assert metric["label"] == [{"name": "kind", "value": label}]
    assert metric["summary"]["sampleCount"] == "100"
    assert metric["summary"]["quantile"][1] == {"quantile": 0.9, "value": 90}
