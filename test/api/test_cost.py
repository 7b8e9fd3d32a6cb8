import asyncio
import json
from decimal import Decimal

import pytest

from dispatcher.api.native import cost
from dispatcher.model.errors import StorageError
from dispatcher.queue.sql.history import History

COST = "/api/v1/cost"


async def test_the_report_adds_up_and_agrees_with_the_container(api):
    container = await api.finished({"command": ["sleep", "0.2"], "name": "nap"})
    report = json.loads(await api.read(f"{COST}?by=container&since=1h"), parse_float=Decimal)
    [item] = report["items"]
    assert (item["key"], item["name"], item["attempts"]) == (container["uuid"], "nap", 1)
    assert float(item["cost"]) == pytest.approx(container["cost"], abs=3e-9)
    overheads = sum(report[kind] for kind in ("boot", "idle", "unused", "deleted"))
    assert item["cost"] + overheads == report["bill"] > 0
    past = await api.json(f"{COST}?until=2020-01-01T01:00%2B01:00")
    assert (past["until"], past["bill"], past["items"]) == ("2020-01-01T00:00:00.000000Z", 0, [])


async def test_a_bad_query_names_its_fault(api):
    for query, words in {
        "by=colour": "by: 'colour' is not one of",
        "by=label:": "by: 'label:' is not one of",
        "since=yesterday": "since: 'yesterday' is not a time",
        "until=2026-02-30": "until: '2026-02-30' is not a time",
        "since=1d&until=2d": "since: must be earlier",
    }.items():
        [error] = await api.errors(400, "GET", f"{COST}?{query}")
        assert error.startswith(words)


async def test_an_early_failure_has_its_status(api, monkeypatch):
    async def fail(self):
        raise StorageError("it broke")

    monkeypatch.setattr(History, "deleted_until", fail)
    assert await api.errors(503, "GET", COST) == ["it broke"]


async def test_a_slow_report_keeps_its_client_waiting(api, monkeypatch):
    heard = asyncio.Event()

    async def stall(self):
        await heard.wait()
        return 0.0

    monkeypatch.setattr(History, "deleted_until", stall)
    monkeypatch.setattr(cost, "QUIET_S", 0.01)
    async with api.request("GET", COST) as response:
        assert await response.content.readexactly(2) == b"  "
        heard.set()
        assert json.loads(await response.content.read())["items"] == []
