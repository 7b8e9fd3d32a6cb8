"""A store that is down while outputs are due, on the virtual clock."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from dispatcher.model.files import Output
from dispatcher.scheduler.staging.outputs import OutputCollector
from dispatcher.scheduler.staging.stager import OUTAGE_S, Stager
from dispatcher.simulation.loop import VirtualLoop
from dispatcher.storage.protocol import TransferFailed
from test.support.world import make_config, sleeper


class Flaky(OutputCollector):
    def __init__(self, down_s):
        outputs = tuple(Output(name, f"s3://lab/{name}") for name in "xyz")
        super().__init__(Mock(), "a", sleeper(0, outputs=outputs))
        self.up_at = asyncio.get_running_loop().time() + down_s

    async def fetch_next(self, stream):
        if asyncio.get_running_loop().time() < self.up_at:
            raise TransferFailed("S3 answered 503", transient=True)
        del self.pending[0]


@pytest.mark.parametrize(("down_s", "lost"), [(600, 0), (10 * OUTAGE_S, 3)])
def test_outputs_wait_out_an_outage_but_not_for_ever(down_s, lost):
    async def story():
        clock, collector, run = asyncio.get_running_loop().time, Flaky(down_s), Mock()
        began = clock()
        run.worker.node.open_stream = AsyncMock(return_value=Mock())
        await Stager(Mock(), make_config)._fetch_outputs(run, collector)
        assert len(collector.problems) == lost
        assert clock() - began < OUTAGE_S + 60

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(story())
