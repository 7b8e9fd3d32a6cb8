import io
import json

from dispatcher.api.intake import bodies
from dispatcher.api.intake.specs import NewContainer
from dispatcher.model.errors import StorageError, StorageFull
from dispatcher.queue.sql.queue import SqlQueue
from test.api.conftest import CONTAINERS, DISPATCH, HELD

BAD_FIELDS = [
    ("command", "echo hi", '["sh", "-c"'),
    ("command", [], "program"),
    ("command", [""], "program"),
    ("command", ["a", "b\0"], "[1] must not hold a NUL"),
    ("command", ["a", "\ud800"], "surrogate"),
    ("command", ["sleep", 1], "quotes"),
    ("env", {"A=B": "c"}, "variable name"),
    ("env", {"": "c"}, "variable name"),
    ("env", {"A": "\0"}, "NUL"),
    ("name", "\udcff", "surrogate"),
    ("labels", {"\udcff": ""}, "surrogate"),
    ("vcpus", float("nan"), "number"),
    ("vcpus", 0, "number"),
    ("vcpus", True, "number"),
    ("ram", 10**400, "1PiB"),
    ("ram", "lots", "lots"),
    ("timeout", float("inf"), "duration"),
    ("priority", -1, "number"),
    ("priority", 1.5, "whole"),
    ("after", "fetch", "list"),
    ("after", ["nobody"], "nobody"),
    ("comand", ["true"], "command"),
]
ODD_VALUES = [None, True, -1, 0, 1e308, 10**30, "", "\0", "\ud800", "9" * 5000, "1e999", "²", {}]
ODD_VALUES += [[], [[]], [None], ["\udc80"], {"\ud800": {}}, "9" * 400 + "h", "9" * 400 + "G"]


async def test_a_refusal_names_the_field_and_the_cause_and_stores_nothing(api):
    for field, value, cause in BAD_FIELDS:
        bad = {**HELD, field: value}
        for body, place in ((bad, field), ([HELD, bad], f"[1].{field}")):
            [error] = await api.errors(400, "POST", CONTAINERS, json=body)
            assert error.startswith(place) and cause in error.removeprefix(place), error
    cycle = [{**HELD, "name": "a", "after": ["b"]}, {**HELD, "name": "b", "after": ["a"]}]
    assert "cycle" in (await api.errors(400, "POST", CONTAINERS, json=cycle))[0]
    assert (await api.json(CONTAINERS))["total"] == 0


async def test_no_odd_value_gives_a_server_error(api):
    path = await api.path_of(HELD)
    for value in ODD_VALUES:
        for field in [*NewContainer.model_fields, "\ud800", ""]:
            status = await api.status("POST", CONTAINERS, json={**HELD, field: value})
            assert status in (200, 400), (field, value)
        for method, url in (("POST", CONTAINERS), ("PATCH", path), ("POST", f"{path}/cancel")):
            assert await api.status(method, url, data=json.dumps(value)) in (200, 400), value
    for text in ("%00", "%ff", "%ED%A0%80", "-1", "9" * 30, "%C2%B2"):
        for key in ("state", "name", "submission", "limit", "cursor", "order", text):
            assert await api.status("GET", f"{CONTAINERS}?{key}={text}") in (200, 400), key
        for key in ("offset", "attempt", "follow"):
            await api.errors(400, "GET", f"{path}/logs/stdout?{key}={text}")
        await api.errors(404, "GET", f"{CONTAINERS}/{text}")


async def test_bodies_that_are_not_plain_json(api):
    for raw, cause in [
        (b"", "not valid JSON"),
        (b'{"command": ["a"', "line 1"),
        (b'{"name": "\xff"}', "UTF-8"),
        (b'{"ram": 1, "ram": 2}', "twice"),
        (b"9" * 5000, "digits"),
        (b"[" * 100_000, "32 levels"),
        (b"[" + b"0," * bodies.VALUES_MAX + b"0]", "JSON values"),
        (b"[" + b"{}," * 100_000 + b"{}]", "100,000 containers"),
    ]:
        [error] = await api.errors(400, "POST", CONTAINERS, data=io.BytesIO(raw))
        assert cause in error
    brackets_in_text = json.dumps({**HELD, "command": ["\\", '"' + "[" * 100]})
    await api.json(CONTAINERS, "POST", data=brackets_in_text.encode("utf-8-sig"))


async def test_the_number_of_errors_is_bounded(api):
    errors = await api.errors(400, "POST", CONTAINERS, json=[{"x" * 5000: 1}] * 1000)
    assert len(errors) == 21 and max(map(len, errors)) < 1100


async def test_errors_of_http_itself_are_json_too(api):
    await api.errors(404, "GET", "/api/v2")
    await api.errors(405, "DELETE", CONTAINERS)
    await api.errors(413, "POST", CONTAINERS, data=io.BytesIO(b" " * (bodies.BODY_BYTES_MAX + 1)))
    hold = f"{DISPATCH}/instances/hold"
    for path in (CONTAINERS, hold):
        await api.errors(400, "POST", path, data=b"not gzip", headers={"Content-Encoding": "gzip"})
    await api.errors(413, "POST", hold, data={"instance_id": "x" * 100_000})
    for kind in ("multipart/form-data", "application/x-www-form-urlencoded; charset=none"):
        await api.errors(400, "POST", hold, data=b"a=b", headers={"Content-Type": kind})


async def test_storage_errors_have_their_own_statuses(api, monkeypatch):
    for status, kind in ((507, StorageFull), (503, StorageError)):

        async def fail(*args, kind=kind, **options):
            raise kind("the disk says no")

        monkeypatch.setattr(SqlQueue, "submit", fail)
        assert await api.errors(status, "POST", CONTAINERS, json=HELD) == ["the disk says no"]
