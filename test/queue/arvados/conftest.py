import asyncio

import pytest

from dispatcher.model.container import Attempt
from dispatcher.queue.arvados.client import ArvadosClient
from dispatcher.queue.arvados.poller import PollSettings
from dispatcher.queue.arvados.queue import ArvadosQueue
from dispatcher.simulation.loop import VirtualLoop
from test.support.arvados_api import ROOT_TOKEN, FakeArvados

POLL_S = 10
ATTEMPT = Attempt("a1", "default", "i-1", "small", 0.1, 0.0)


class Rig:
    """The queue and the fake on the virtual clock."""

    def __init__(self, runner):
        self.loop = runner.get_loop()
        self.run = self.loop.run_until_complete
        self.api = FakeArvados(max_attempts=3)
        self.client = ArvadosClient(self.api.send, ROOT_TOKEN, 16)
        self.require_lead = lambda: None
        self.queue = ArvadosQueue(
            self.client, PollSettings(POLL_S), self.loop.time, lambda: self.require_lead()
        )
        self.heard = {}
        self.queue.subscribe(lambda news: self.heard.update({c.uuid: c for c in news}))
        self.polling = None

    def start(self):
        self.run(self.queue.start())
        self.polling = self.loop.create_task(self.queue.run())
        self.advance(1)

    def advance(self, seconds=POLL_S):
        self.run(asyncio.sleep(seconds))

    def lock(self, uuid):
        return self.run(self.queue.lock(self.heard[uuid], ATTEMPT))

    def locked(self):
        uuid = self.api.add()
        self.start()
        assert self.lock(uuid)
        return uuid

    def state(self, uuid):
        return self.api.containers[uuid]["state"]


@pytest.fixture
def rig():
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        rig = Rig(runner)
        yield rig
        assert not (rig.polling and rig.polling.done()), rig.polling
        assert not rig.api.mistakes
