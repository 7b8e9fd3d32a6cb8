"""How probes and handshakes are spread over time."""

import asyncio
import itertools

from dispatcher.simulation.link import Trip
from dispatcher.worker.timing import ConcurrencyLimit, Pace, now


def test_probes_keep_up_with_the_interval(world):
    world.start()
    _, machine = world.running(1000)
    world.advance(600)
    gaps_s = [b - a for a, b in itertools.pairwise(machine.link.calls["report"][-50:])]
    assert 9.4 < min(gaps_s) < sum(gaps_s) / len(gaps_s) < 10


def test_probes_fall_on_shared_ticks(world):
    world.start()
    _, machine = world.running(1000)
    world.advance(600)
    assert all(at % 0.25 < 1e-6 for at in machine.link.calls["report"][-50:])


def test_a_pace_lets_a_batch_run_ahead_and_keeps_its_rate(world):
    pace = Pace()

    async def go():
        await pace.wait(per_second=1, ahead_s=2)
        return now()

    async def crowd():
        return await asyncio.gather(*(go() for _ in range(5)))

    assert world.run(crowd()) == [0, 0, 0, 3, 4]


def test_slow_answers_do_not_stretch_the_interval(world):
    world.start()
    _, machine = world.running(1000)
    machine.link.plan("report", *[Trip(back_s=3)] * 20)
    world.advance(150)
    gaps_s = [b - a for a, b in itertools.pairwise(machine.link.calls["report"][-10:])]
    assert 9.4 < min(gaps_s) <= max(gaps_s) < 10.1


def test_a_concurrency_limit_admits_a_few_at_once_and_stops_counting_those_that_hang(world):
    limit, entered_at = ConcurrencyLimit(at_once=2, longest_s=10), []

    async def stay(seconds):
        async with limit.turn():
            entered_at.append(now())
            await asyncio.sleep(seconds)

    async def crowd(*stays_s):
        await asyncio.gather(*map(stay, stays_s))

    world.run(crowd(100, 100, 1, 1, 1))
    world.run(crowd(1, 1, 1))
    assert entered_at == [0, 0, 10, 10, 11, 100, 100, 101]


def test_a_concurrency_limit_admits_no_more_while_we_are_short_of_cpu(world):
    limit, entered_at = ConcurrencyLimit(at_once=1, longest_s=10), []

    async def stay():
        async with limit.turn():
            entered_at.append(now())
            await asyncio.sleep(100)

    async def crowd():
        loop = asyncio.get_running_loop()
        loop.call_later(9, loop._jump_to, 15)  # A callback that keeps the loop for 6 s.
        await asyncio.gather(stay(), stay())

    world.run(crowd())
    assert entered_at == [0, 25]
