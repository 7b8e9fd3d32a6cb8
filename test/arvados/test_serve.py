"""`crunch-dispatch serve` on a config.yml with no key of ours, and real processes as runners."""

import asyncio
import hashlib
import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import pytest
from psycopg.conninfo import conninfo_to_dict

from dispatcher.config.paths import default_state_dir
from test.arvados.cluster import MANAGEMENT_TOKEN, write_config
from test.drivers.end_to_end import run
from test.support.arvados_api import CLUSTER, ROOT_TOKEN, FakeArvados
from test.support.daemon import start
from test.support.polling import eventually

STAND_IN = Path(__file__).parents[1] / "worker" / "arvados" / "stand_in_runner.py"


class Site:
    def __init__(self, folder, api, url, stack):
        self.folder, self.api, self._url, self._stack = folder, api, url, stack
        (folder / "var/lock").mkdir(parents=True)
        self._runner = folder / "arvados-server"
        self._runner.write_text(
            f'#!/bin/sh\nCRUNCH_ROOT={folder} exec {sys.executable} -S {STAND_IN} "$@"\n'
        )

    def serve(self, **settings):
        cloud_vms = {
            "BootProbeCommand": "true",
            "DeployRunnerBinary": str(self._runner),
            "DeployRunnerDirectory": str(self.folder / "deployed"),
            "PollInterval": "100ms",
            "TimeoutSignal": "100ms",
        }
        settings |= {
            "Containers": {"CloudVMs": cloud_vms},
            "InstanceTypes": {"small": {"VCPUs": 2, "RAM": "4GiB", "Price": 0.1}},
        }
        config = write_config(self.folder, self._url, settings)
        with (self.folder / "log").open("a") as log:
            process = start("serve", "--arvados", "--config", config, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def logged(self, text):
        return (self.folder / "log").read_text().count(text)

    async def runner_of(self, uuid):
        """What it was told. The stand-in makes no calls, so its call is made for it."""
        path = self.folder / f"{uuid}.told"
        await eventually(path.exists, within_s=30)
        self._stack.callback((self.folder / f"{uuid}.end").touch)
        self.api.update(uuid, state="Running")
        return json.loads(path.read_text())

    async def get(self, path):
        url = (default_state_dir(CLUSTER) / "url").read_text().strip()
        headers = {"Authorization": f"Bearer {MANAGEMENT_TOKEN}"}
        async with aiohttp.request("GET", url + path, headers=headers) as reply:
            return await reply.json()


@pytest.fixture
async def site(tmp_path):
    api = FakeArvados()
    async with api.serve() as url:
        with ExitStack() as stack:
            yield Site(tmp_path, api, url, stack)
    log = (tmp_path / "log").read_text()
    print(log)
    assert ROOT_TOKEN not in log and "Traceback" not in log and not api.mistakes


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"


async def test_it_runs_the_queue_and_adopts_after_kill_9(site):
    api = site.api
    crashes, held, huge = api.add(), api.add(), api.add(vcpus=64)
    process = site.serve()
    told = {uuid: await site.runner_of(uuid) for uuid in (crashes, held)}
    assert told[held]["config"]["Env"]["ARVADOS_API_TOKEN"] == ROOT_TOKEN
    await eventually(lambda: api.containers[huge]["state"] == "Cancelled")
    process.kill()
    process.wait()

    process = site.serve()
    await eventually(lambda: site.logged("adopted an attempt") == 2 == site.logged('"listening"'))
    [instance] = (await site.get("/arvados/v1/dispatch/instances"))["items"]
    assert instance["running_container_uuids"] == sorted(told)
    entry = await site.get(f"/arvados/v1/dispatch/container?container_uuid={held}")
    assert (entry["container"]["state"], entry["scheduling_status"]) == ("Running", "")
    assert await site.get("/_health/ping") == {"health": "OK"}
    assert all(is_alive(runner["pid"]) for runner in told.values())

    os.kill(told[crashes]["pid"], signal.SIGKILL)
    api.update(held, priority=0)
    await eventually(lambda: all(api.containers[uuid]["state"] == "Cancelled" for uuid in told))
    assert not is_alive(told[held]["pid"])
    process.terminate()
    assert await asyncio.to_thread(process.wait, 30) == 0


async def test_it_can_be_stopped_while_the_api_is_down(site):
    site.api.overload(10**6)
    process = site.serve()
    await eventually(lambda: site.api.requests)
    process.terminate()
    assert await asyncio.to_thread(process.wait, 10) == 0


async def test_systemd_hears_why_it_waits_for_the_api_and_when_that_is_over(site, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + systemd.getsockname()[1:].decode())
        site.api.overload(10**6)
        site.serve()
        news = await asyncio.to_thread(systemd.recv, 1000)
        assert news.startswith(b"READY=1\nSTATUS=Standing by") and b"HTTP 503" in news
        site.api.overload(0)
        assert await asyncio.to_thread(systemd.recv, 1000) == b"READY=1\nSTATUS="
        assert await site.get("/_health/ping") == {"health": "OK"}


async def test_purge_finds_the_clusters_vms_once_the_dispatcher_has_stopped(site):
    async def purge(*flags):
        arguments = "purge", "--arvados", "--config", site.folder / "config.yml", "--json", *flags
        return await asyncio.to_thread(run, *arguments)

    uuid = site.api.add()
    process = site.serve()
    runner = await site.runner_of(uuid)
    assert "stop it first" in (await purge("--yes")).stderr
    process.terminate()
    await asyncio.to_thread(process.wait, 30)
    found = json.loads((await purge()).stdout)
    assert found["instance_set"] == hashlib.md5(ROOT_TOKEN.encode()).hexdigest()
    assert len(found["items"]) == 1 and is_alive(runner["pid"])
    assert [item["gone"] for item in json.loads((await purge("--yes")).stdout)["items"]] == [True]
    assert not json.loads((await purge()).stdout)["items"]

    config = site.folder / "config.yml"
    config.write_text(config.read_text().replace(ROOT_TOKEN, "''"))
    assert "SystemRootToken: is unset" in (await purge("--yes")).stderr


@pytest.mark.real
async def test_it_acts_only_while_it_holds_the_advisory_lock(site, postgres):
    api, connection = site.api, conninfo_to_dict(postgres.new_database())
    holder = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 10005 AND granted"
    with postgres.connect(connection["dbname"]) as other:
        other.execute("SELECT pg_advisory_lock(10005)")
        first = api.add()
        process = site.serve(PostgreSQL={"Connection": connection}, Dispatch={"Lease": "2s"})
        await eventually(lambda: site.logged("standing by"))
        assert not api.requests
        other.execute("SELECT pg_advisory_unlock(10005)")
        runner = await site.runner_of(first)
        assert other.execute("SELECT pg_try_advisory_lock(10005)").fetchone() == (False,)

        other.execute(f"SELECT pg_terminate_backend(({holder})), pg_advisory_lock(10005)")
        await eventually(lambda: site.logged("standing by") == 2)
        second, requests = api.add(), len(api.requests)
        await asyncio.sleep(0.5)
        assert len(api.requests) == requests and is_alive(runner["pid"])
        other.execute("SELECT pg_advisory_unlock(10005)")
        await site.runner_of(second)

        process.send_signal(signal.SIGSTOP)
        await eventually(lambda: not other.execute(holder).fetchone(), within_s=10)
    assert not site.logged(postgres.password)
