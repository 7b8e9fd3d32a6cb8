from dataclasses import replace

import pytest

from dispatcher.model.container import Outcome, Result, State
from test.queue.support import LOST, SUCCESS, run, spec, start

MIB = 2**20
FAILURE = Result(Outcome.EXITED, 1)
OOM = Result(Outcome.OOM, 137, "out of memory")
PREEMPTED = Result(Outcome.PREEMPTED)
ADVANCED = Result(Outcome.PREEMPTED, advanced=True)


@pytest.mark.parametrize(
    ("fields", "results"),
    [
        ({"retries": 2}, [FAILURE] * 3),
        ({"retries": 2}, [FAILURE, SUCCESS]),
        ({"retries": 1}, [LOST, FAILURE, PREEMPTED, replace(OOM, node_fault=True), FAILURE]),
        ({"retries": 5, "max_attempts": 3}, [FAILURE, LOST, FAILURE]),
        ({"max_attempts": 3}, [FAILURE]),
        ({"max_attempts": 3}, [ADVANCED] * 3),
        ({}, [PREEMPTED] * 99 + [ADVANCED] * 2 + [PREEMPTED] * 100),
        ({"retries": 5}, [OOM]),
        ({"retries": 5}, [Result(Outcome.TIMEOUT, 143)]),
        ({"retries": 1, "ram_max_bytes": 4 * MIB}, [OOM, FAILURE, OOM, FAILURE]),
        ({"ram_max_bytes": 64 * MIB, "max_attempts": 1}, [OOM]),
    ],
)
async def test_only_the_last_result_is_final_and_will_retry_foretells_it(queue, fields, results):
    [container] = await queue.submit([spec(**fields)])
    foretold, requeued = [], []
    for result in results:
        attempt = await start(queue, container)
        foretold.append(queue.will_retry(container, result))
        await queue.finish(container.uuid, replace(attempt, result=result))
        requeued.append(container.uuid in queue.unfinished)
    assert foretold == requeued == [True] * (len(results) - 1) + [False]
    assert (await queue.reader.get(container.uuid)).outcome is results[-1].outcome


@pytest.mark.parametrize(
    ("largest", "sizes", "why"),
    [(99, [1, 2, 4, 8, 12], "ram_max is 12MiB"), (7, [1, 2, 4, 7], "holds more than its 7MiB")],
)
async def test_ram_doubles_as_far_as_allowed_across_restarts(store, largest, sizes, why):
    [container] = await store.queue.submit([spec(ram_max_bytes=12 * MIB)])
    while not container.state.final:
        queue = await store.restart()
        queue.fits = lambda c: c.spec.resources.ram_bytes <= largest * MIB
        container = await run(queue, container, OOM)
    assert [attempt.ram_bytes / MIB for attempt in container.attempts] == sizes
    assert container.message.startswith("out of memory; ") and container.message.endswith(why)


async def test_a_cancel_forbids_a_retry_though_the_callers_copy_is_stale(queue):
    [container] = await queue.submit([spec(retries=3)])
    attempt = await start(queue, container)
    await queue.cancel(container.uuid, "stop")
    assert not queue.will_retry(container, FAILURE)
    await queue.finish(container.uuid, replace(attempt, result=FAILURE))
    assert (await queue.reader.get(container.uuid)).state is State.COMPLETE
