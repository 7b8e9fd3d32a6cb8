"""Schemathesis on a real service. FUZZ_EXAMPLES sets the count for each route and mode."""

import json
import os
import secrets
import signal
from collections import Counter, defaultdict

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from test.support.daemon import Daemon

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 8))
TOKEN = secrets.token_hex(16)
HANG_S = 30
AREA = "0123456789abcdef" * 2
HELD = {"command": ["true"], "priority": 0}


class Barren(Daemon):
    """No container fits its one type, so nothing is ever bought, run, pulled or fetched."""

    def __init__(self, folder):
        self.folder, self.config = folder, folder / "config.json"
        body = {
            "ManagementToken": TOKEN,
            "Dispatch": {"Listen": "127.0.0.1:0", "StateDir": "state"},
            "Containers": {"ReserveExtraRAM": "1GiB", "CloudVMs": {"Driver": "loopback"}},
            "InstanceTypes": {"crumb": {"VCPUs": 1, "RAM": "1GiB", "Price": 0.01}},
        }
        self.config.write_text(json.dumps(body))
        self.start()


@pytest.fixture
def service(tmp_path):
    service = Barren(tmp_path)
    yield service
    service.stop(signal.SIGKILL)


def real_subjects(client, operation):
    """Random names reach only the 404. What may be waited for is over, so any wait is a hang."""
    if "/transfers/" in operation.path:
        client.call("PUT", f"/api/v1/transfers/{AREA}")
        return {"id": AREA}
    [container] = client.submit([HELD])
    if operation.method.upper() == "GET" or operation.path.endswith("/rerun"):
        client.cancel(container["uuid"])
    return {"uuid": container["uuid"], "id": container["submission"]}


def fuzz(operation, mode, subjects, send):
    is_submission = operation.label == "POST /api/v1/containers"

    @settings(
        max_examples=EXAMPLES * (4 if is_submission else 1),
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(operation.as_strategy(generation_mode=mode), st.sampled_from([True, True, False]))
    def run(case, real):
        if real and isinstance(case.path_parameters, dict):
            case.path_parameters.update(
                {k: subjects[k] for k in subjects.keys() & case.path_parameters}
            )
        send(case)
        if is_submission and isinstance(body := case.body, dict):
            # One bad field refuses the lot, so each also goes alone in a sound container.
            case.query, case.headers = {}, {}
            for field, value in body.items():
                case.body = HELD | {field: value}
                send(case)

    run()


@pytest.mark.real
@pytest.mark.timeout(900)
def test_no_request_gets_a_500_or_hangs(service):
    import requests
    import schemathesis

    client, statuses = service.client, defaultdict(Counter)
    [probe] = client.submit([{"command": ["true"], "ram": "1MiB", "vcpus": 0.01}])
    ended = client.call("GET", f"/api/v1/containers/{probe['uuid']}", {"wait": 30})
    assert ended["outcome"] == "unsatisfiable", "generated containers could run here"

    document = client.call("GET", "/api/v1/openapi.json")
    schemathesis.openapi.from_dict(document).validate()
    # Or it would spend its examples on leaving the token out.
    del document["security"]
    schema = schemathesis.openapi.from_dict(document)
    session = requests.Session()
    session.trust_env = False
    url = client.server().url

    def send(case):
        request = case.as_transport_kwargs(url, headers={"Authorization": f"Bearer {TOKEN}"})
        with session.request(**request, timeout=HANG_S, stream=True) as reply:
            statuses[case.operation.label][reply.status_code] += 1
            endless = reply.headers.get("Content-Type") == "text/event-stream"
            body = b"" if endless else reply.content
        assert reply.status_code < 500, (
            request,
            body,
            (service.folder / "log").read_text()[-3000:],
        )
        if reply.status_code >= 400:
            assert json.loads(body)["errors"], request

    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in operations:
        subjects = real_subjects(client, operation)
        fuzz(operation, schemathesis.GenerationMode.POSITIVE, subjects, send)
        if operation.query or operation.body:
            try:
                fuzz(operation, schemathesis.GenerationMode.NEGATIVE, subjects, send)
            except Unsatisfiable:
                # Any text is right for some queries.
                assert not operation.body

    print(
        sum(sum(seen.values()) for seen in statuses.values()),
        "requests",
        statuses["POST /api/v1/containers"],
    )
    assert len(statuses) == len(operations) > 25
    assert not any(seen[401] or seen[403] for seen in statuses.values())
    assert all(statuses["POST /api/v1/containers"][status] > EXAMPLES for status in (200, 400))
    assert not client.instances()
    assert not list(service.folder.rglob("lo-*"))
    assert "Traceback" not in (service.folder / "log").read_text()
