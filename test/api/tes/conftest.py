import re
from dataclasses import replace
from unittest.mock import MagicMock

import aiohttp
import pytest
from aiohttp.test_utils import TestServer

from dispatcher.api.app import make_app
from dispatcher.config.load import parse_config
from dispatcher.model.container import Attempt
from dispatcher.storage.logs import FileLogs
from test.api.conftest import TOKEN, Api
from test.api.tes.specification import check_reply
from test.queue.support import Store

BASE = "/ga4gh/tes/v1"
TRUE = {"image": "busybox", "command": ["true"]}
RULES = [
    {"User": "someone-else", "GPUs": 8},
    {"Name": "ALIGN*", "Tags": {"lab": "b*"}, "GPUs": 2, "Preemptible": False},
    {"Tags": {"lab": "*"}, "Preemptible": True, "Timeout": "2h", "RAMMax": "8GiB"},
]


class Tes(Api):
    """The routes on a real queue, where the test plays the scheduler. Each reply is validated."""

    async def call(self, method, route, *, base=BASE, json=None, params=()):
        reply = await self.json(base + route, method, json=json, params=params)
        view = dict(params).get("view")
        check_reply(method, re.sub(r"(?<=/tasks/)[^:]+", "{id}", route), view, reply)
        return reply

    async def create(self, **fields):
        return (await self.call("POST", "/tasks", json={"executors": [TRUE]} | fields))["id"]

    async def get(self, task, view="FULL", base=BASE):
        return await self.call("GET", f"/tasks/{task}", base=base, params={"view": view})

    async def start(self, task):
        container = self.queue.unfinished[task]
        attempt = Attempt(f"{task}-{len(container.attempts)}", "cloud", "i-1", "small", 1, 990.0)
        assert await self.queue.lock(container, attempt)
        return attempt

    async def run(self, task, result):
        await self.queue.finish(task, replace(await self.start(task), result=result))


@pytest.fixture
async def tes(tmp_path):
    (data := tmp_path / "data").mkdir()
    dispatch = {"StateDir": "state", "StorageRoots": [str(data)], "TES": {"Rules": RULES}}
    config, scheduling = parse_config({"Dispatch": dispatch}, tmp_path), MagicMock()
    scheduling.view.status.return_value = "waiting for an instance"
    store = await Store(None).open()
    logs = FileLogs(tmp_path / "logs", store.executor)
    app = make_app(
        config=lambda: config,
        queue=store.queue,
        scheduling=scheduling,
        pool=MagicMock(),
        logs=logs,
        token=lambda: TOKEN,
    )
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        tes = Tes(str(server.make_url("")), session)
        tes.queue, tes.logs, tes.data = store.queue, logs, data
        yield tes
    await store.close()
