"""How probes and handshakes are spread over time."""

import asyncio
import itertools

from dispatcher.worker.timing import Gate, now


def test_probes_keep_up_with_the_interval(world):
    world.start()
    _, machine = world.running(1000)
    world.advance(600)
    gaps_s = [b - a for a, b in itertools.pairwise(machine.link.calls["report"][-50:])]
    assert 9.5 < min(gaps_s) < sum(gaps_s) / len(gaps_s) < 10


def test_a_gate_admits_a_few_at_once_and_stops_counting_those_that_hang(world):
    gate, entered_at = Gate(at_once=2, longest_s=10), []

    async def stay(seconds):
        async with gate.turn():
            entered_at.append(now())
            await asyncio.sleep(seconds)

    async def crowd(*stays_s):
        await asyncio.gather(*map(stay, stays_s))

    world.run(crowd(100, 100, 1, 1, 1))
    world.run(crowd(1, 1, 1))
    assert entered_at == [0, 0, 10, 10, 11, 100, 100, 101]
