"""Schemathesis on the TES routes of a real service. FUZZ_EXAMPLES sets the count for each."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from test.api.tes.conftest import BASE, TRUE
from test.api.tes.specification import check_reply, specification
from test.chaos.test_api_fuzz import HANG_S, TOKEN, service

__all__ = ["service"]

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 10))
SOUND = {"executors": [TRUE]}


def fuzz(operation, mode, send, known_id):
    @settings(
        max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    @given(operation.as_strategy(generation_mode=mode), st.booleans())
    def run(case, real):
        if real and "{id}" in operation.path:
            case.path_parameters = {"id": known_id}
        send(case)
        # One bad field refuses the lot, so each also goes alone.
        if isinstance(body := case.body, dict):
            for field, value in body.items():
                case.body = SOUND | {field: value}
                send(case)
        elif isinstance(query := case.query, dict):
            for parameter, value in query.items():
                case.query = {parameter: value}
                send(case)

    run()


@pytest.mark.real
@pytest.mark.timeout(900)
def test_each_reply_is_valid_or_a_refusal_with_a_cause(service):
    import requests
    import schemathesis

    url, statuses = service.client.server().url.rstrip("/") + BASE, Counter()
    session = requests.Session()
    session.trust_env = False
    session.headers["Authorization"] = f"Bearer {TOKEN}"

    def send(case):
        request, operation = case.as_transport_kwargs(url), case.operation
        reply = session.request(**request, timeout=HANG_S)
        statuses[operation.label, reply.status_code] += 1
        assert reply.status_code in (200, 400, 404, 405), (request, reply.text)
        if reply.status_code == 200:
            view = (case.query or {}).get("view")
            view = view[0] if isinstance(view, list) and view else view
            check_reply(operation.method, operation.path, view, reply.json())
        else:
            assert reply.json()["errors"], request

    known_id = session.post(f"{url}/tasks", json=SOUND).json()["id"]
    schema = schemathesis.openapi.from_dict(specification())
    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in operations:
        fuzz(operation, schemathesis.GenerationMode.POSITIVE, send, known_id)
        if operation.query or operation.body:
            fuzz(operation, schemathesis.GenerationMode.NEGATIVE, send, known_id)

    everything = session.get(f"{url}/tasks", params={"view": "FULL", "page_size": 2047}).json()
    check_reply("GET", "/tasks", "FULL", everything)
    print(statuses.total(), "requests", dict(statuses))
    assert len(operations) == 5
    assert all(statuses[operation.label, 200] for operation in operations)
    assert statuses["POST /tasks", 400]
    assert not service.client.instances()
    assert "Traceback" not in (service.folder / "log").read_text()
