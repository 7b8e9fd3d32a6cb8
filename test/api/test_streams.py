import asyncio
import random

import aiohttp
import pytest

from dispatcher.api.native import events
from dispatcher.service import Service
from dispatcher.worker.pool import Pool
from test.api.conftest import CONTAINERS, HELD, Api, gated, make_config, next_event


async def test_a_followed_log_is_whole_across_the_switch_to_the_store(api, tmp_path):
    data = random.Random(1).randbytes(3_000_000)
    (tmp_path / "data").write_bytes(data)
    cat = f"cat '{tmp_path}/data'"
    path = await api.path_of(gated(tmp_path / "gate", cat, f"{cat}; echo end >&2"))
    async with api.request("GET", f"{path}/logs/stdout?follow=true") as response:
        assert response.content_type == "application/octet-stream"
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert response.headers["Crunch-Attempt"] == "1"
        assert await response.content.readexactly(len(data)) == data
        assert await api.read(f"{path}/logs/stdout?offset=5") == data[5:]
        (tmp_path / "gate").touch()
        assert await response.content.read() == data
    assert await api.read(f"{path}/logs/stdout?attempt=1&offset=7") == data[7:] + data
    assert await api.read(f"{path}/logs/stdout?offset={2**50}") == b""
    assert await api.read(f"{path}/logs/stderr") == b"end\n"
    await api.errors(404, "GET", f"{path}/logs/stdout?attempt=2")


async def test_events_tell_the_story_of_one_submission(api):
    [container] = await api.submit(HELD)
    async with api.request("GET", f"/api/v1/events?submission={container['submission']}") as stream:
        await api.submit(HELD)
        await api.json(f"{CONTAINERS}/{container['uuid']}", "PATCH", json={"priority": 1})
        states, instance = [], None
        while "Complete" not in states:
            kind, data = await next_event(stream)
            if kind == "container":
                assert data["uuid"] == container["uuid"]
                states.append(data["state"])
                instance = data["instance"]
        assert states[:2] == ["Queued", "Locked"]
        await api.read(f"/arvados/v1/dispatch/instances/kill?instance_id={instance}", "POST")
        while not data.get("gone"):
            kind, data = await next_event(stream)
        assert (kind, data["id"]) == ("instance", instance)


async def test_a_reader_that_falls_behind_is_disconnected(api, monkeypatch):
    monkeypatch.setattr(events, "BACKLOG_MAX", 5)
    async with api.request("GET", "/api/v1/events") as stream:
        await api.submit([HELD] * 6)
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()


async def test_a_reader_that_leaves_is_unsubscribed(api, monkeypatch):
    unsubscribed = asyncio.Event()
    monkeypatch.setattr(Pool, "watch", lambda pool, listener: unsubscribed.set)
    async with api.request("GET", "/api/v1/events") as stream:
        assert not unsubscribed.is_set()
        stream.close()
    await asyncio.wait_for(unsubscribed.wait(), 60)


async def test_stopping_cuts_streams_so_that_none_looks_complete(tmp_path):
    config = make_config(tmp_path)
    async with aiohttp.ClientSession() as session:
        try:
            async with Service(config) as service:
                api = Api(service.url, session)
                path = await api.path_of(gated(tmp_path / "gate"))
                waiting = asyncio.create_task(api.json(f"{path}?wait=3600"))
                log = await api.request("GET", f"{path}/logs/stdout?follow=true")
                changes = await api.request("GET", "/api/v1/events")
            assert (await waiting)["state"] == "Running"
            for stream in (log, changes):
                with pytest.raises(aiohttp.ClientPayloadError):
                    await stream.read()
        finally:
            async with Service(config) as service:
                await service.destroy_instances()
