import json
from contextlib import asynccontextmanager

import aiohttp
import pytest

from dispatcher.config.load import parse_config
from dispatcher.service import Service
from test.support.polling import eventually

TOKEN = "theAdminsLongRandomToken0123456789abcdef"
CONTAINERS = "/api/v1/containers"
DISPATCH = "/arvados/v1/dispatch"
HELD = {"command": ["true"], "priority": 0}


def make_config(directory, token=TOKEN, **dispatch):
    data = {
        "ManagementToken": token,
        "Dispatch": {"Listen": "127.0.0.1:0", "StateDir": "state", **dispatch},
        "Containers": {"CloudVMs": {"Driver": "loopback", "MaxInstances": 1}},
        "InstanceTypes": {"small": {"VCPUs": 2, "RAM": "4GiB", "Price": 0.5}},
    }
    return parse_config(data, directory)


def gated(gate, before="", after=""):
    """A container that runs `before`, waits until the file `gate` exists, and runs `after`."""
    script = f'{before}\nwhile [ ! -e "$0" ]; do sleep 0.02; done\n{after}'
    return {"command": ["sh", "-c", script, str(gate)]}


async def next_event(response):
    kind, data, _ = (await response.content.readuntil(b"\n\n")).decode().split("\n", 2)
    if kind.startswith(":"):
        return await next_event(response)
    return kind.removeprefix("event: "), json.loads(data.removeprefix("data: "))


class Api:
    def __init__(self, url, session, app=None):
        self.url = url
        self.app = app
        self.session = session

    def request(self, method, path, *, token=TOKEN, headers=None, **options):
        bearer = {"Authorization": f"Bearer {token}"} if token else {}
        headers = bearer | (headers or {})
        return self.session.request(method, self.url + path, headers=headers, **options)

    async def status(self, method, path, **options):
        async with self.request(method, path, **options) as response:
            return response.status

    async def read(self, path, method="GET", **options):
        async with self.request(method, path, **options) as response:
            body = await response.read()
            assert response.status == 200, body
            return body

    async def json(self, path, method="GET", **options):
        return json.loads(await self.read(path, method, **options))

    async def errors(self, status, method, path, **options):
        async with self.request(method, path, **options) as response:
            body = await response.json()
            assert (response.status, list(body)) == (status, ["errors"]), body
            return body["errors"]

    async def submit(self, body, **options):
        return (await self.json(CONTAINERS, "POST", json=body, **options))["items"]

    async def path_of(self, body):
        [container] = await self.submit(body)
        return f"{CONTAINERS}/{container['uuid']}"

    async def running(self, body):
        path = await self.path_of(body)

        async def started():
            container = await self.json(path)
            return container if container["state"] == "Running" else None

        return await eventually(started)

    async def finished(self, body):
        return await self.json(f"{await self.path_of(body)}?wait=60")


@asynccontextmanager
async def serving(config):
    async with Service(config) as service, aiohttp.ClientSession() as session:
        try:
            yield Api(service.url.rstrip("/"), session, service.app)
        finally:
            await service.destroy_instances()


@pytest.fixture
async def api(tmp_path):
    async with serving(make_config(tmp_path)) as api:
        yield api
