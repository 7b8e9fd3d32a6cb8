import asyncio

import pytest

from crunch_run import frames
from crunch_run.staging.stream import PULSE_S
from dispatcher.scheduler.staging.stream import TransferStream
from dispatcher.simulation.loop import VirtualLoop
from dispatcher.worker.node import NodeError

PULSE = frames.pack({"pulse": True})


class Pulsing:
    def __init__(self, gap_s, count):
        self._gap_s, self._left = gap_s, count

    async def read(self):
        await asyncio.sleep(self._gap_s)
        self._left -= 1
        return PULSE if self._left >= 0 else frames.pack({"end": True})


def hear(node, listen, after_s=0):
    async def main():
        stream = TransferStream(node, 60)
        await asyncio.sleep(after_s)
        return await listen(stream)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())


def test_slow_work_may_pulse_for_an_hour():
    assert hear(Pulsing(PULSE_S, 1800), TransferStream.receive).header == {"end": True}


def test_the_pulses_of_an_hour_that_we_waited_may_come_at_once():
    assert hear(Pulsing(0, 1800), TransferStream.receive, after_s=3600).header == {"end": True}


def test_a_flood_of_pulses_is_cut_off():
    with pytest.raises(NodeError, match="flood of pulses"):
        hear(Pulsing(0, 1800), TransferStream.receive)


def test_pulses_do_not_keep_a_shared_flow_for_ever():
    with pytest.raises(NodeError, match="stood still for 600s"):
        hear(Pulsing(PULSE_S, 1800), lambda stream: anext(stream.series()))


def test_a_hook_may_take_as_long_as_its_timeout_before_a_save():
    async def listen(stream):
        return [frame async for frame in stream.series(lead_s=3600)]

    assert hear(Pulsing(PULSE_S, 1800), listen) == []
    with pytest.raises(NodeError, match="stood still for 4200s"):
        hear(Pulsing(PULSE_S, 3600), listen)
