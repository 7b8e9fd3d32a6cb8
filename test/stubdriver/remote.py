"""The stub cloud in a process of its own, so that it outlives a dispatcher and is measured apart.

`python -m test.stubdriver.remote FOLDER` serves it on a socket there. This module is also the
driver plugin that reaches it, for a config in the same folder. The folder must be private:
calls are pickled.
"""

import asyncio
import gc
import pickle
import random
import resource
import sys
from pathlib import Path

from dispatcher.drivers.protocol import CloudError

SOCKET = "stub.socket"


class RemoteCloud:
    def __init__(self, folder):
        self._path = folder / SOCKET

    async def call(self, method, *arguments):
        reader, writer = await asyncio.open_unix_connection(self._path)
        try:
            writer.write(pickle.dumps((method, arguments)))
            writer.write_eof()
            answer = pickle.loads(await reader.read())
        finally:
            writer.close()
        if isinstance(answer, CloudError):
            raise answer
        return answer

    async def create(self, order):
        return await self.call("create", order)

    async def instances(self, tags):
        return await self.call("instances", tags)

    async def lookup(self, instance_id):
        return await self.call("lookup", instance_id)

    async def set_tags(self, instance_id, tags):
        await self.call("set_tags", instance_id, tags)

    async def destroy(self, instance_id):
        await self.call("destroy", instance_id)

    async def close(self):
        """Each call has its own connection."""


def check(setup):
    """It has no parameters."""


def open(setup):
    return RemoteCloud(setup.base_dir)


async def _serve(folder):
    # Here, so that the dispatcher that loads the plugin is not charged for the model's memory.
    from test.stubdriver.cloud import StubCloud

    async def answer(reader, writer):
        method, arguments = pickle.loads(await reader.read())
        try:
            result = await getattr(cloud, method)(*arguments)
        except CloudError as error:
            result = error
        writer.write(pickle.dumps(result))
        writer.close()

    async with StubCloud(random.Random(0)) as cloud:
        server = await asyncio.start_unix_server(answer, folder / SOCKET)
        await server.serve_forever()


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.set_threshold(100_000)  # It stands for many machines, which would not pause together.
    asyncio.run(_serve(Path(sys.argv[1])))
