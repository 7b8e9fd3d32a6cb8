import asyncio

import pytest

from dispatcher.model.container import State
from test.queue.arvados.conftest import ATTEMPT, POLL_S
from test.support.arvados_api import OTHER_TOKEN, Refusal


def test_the_whole_queue_is_seen_through_short_pages_in_order_of_creation(rig):
    rig.api.page_size = 70
    uuids = [rig.api.add(priority=2**60 - i) for i in range(300)]
    rig.api.add(priority=0)
    rig.api.lock(rig.api.add(), OTHER_TOKEN)
    rig.start()
    assert sorted(rig.queue.unfinished, key=lambda u: rig.heard[u].sequence) == uuids
    assert all(container.runnable for container in rig.heard.values())


def test_mounts_are_fetched_once_concurrently_and_by_priority(rig):
    rig.api.latency_s = 0.05
    uuids = [rig.api.add(priority=i + 1) for i in range(200)]
    rig.start()
    assert set(uuids[-64:]) <= rig.heard.keys() < set(uuids)
    rig.advance(3 * POLL_S)
    assert sum(path.startswith("containers/") for _, path, _ in rig.api.requests) == 200


def test_what_our_token_has_locked_is_known_in_full_when_start_returns(rig):
    uuid = rig.api.add(mounts={"/tmp": {"kind": "tmp", "capacity": 7}})
    rig.api.lock(uuid)
    rig.api.overload(3)
    rig.run(rig.queue.start())
    container = rig.queue.unfinished[uuid]
    assert (container.state, container.spec.resources.scratch_bytes) == (State.LOCKED, 7)


def test_containers_whose_mounts_fail_keep_no_other_from_being_seen(rig):
    bad, good = [rig.api.add(priority=9) for _ in range(16)], rig.api.add()

    async def fail(method, path, params):
        if path.removeprefix("containers/") in bad:
            raise Refusal(500, "out of memory")

    rig.api.before = fail
    rig.start()
    rig.advance(5 * POLL_S)
    assert list(rig.queue.unfinished) == [good]


def test_those_that_leave_are_announced_as_final_even_through_short_pages(rig):
    held, deleted, taken, *done = (rig.api.add() for _ in range(50))
    for uuid in done:
        rig.api.lock(uuid)
    rig.start()
    rig.api.page_size = 3
    rig.api.update(held, priority=0)
    del rig.api.containers[deleted]
    rig.api.lock(taken, OTHER_TOKEN)
    for uuid in done:
        rig.api.update(uuid, state="Running")
        rig.api.update(uuid, state="Complete")
    rig.advance()
    assert not rig.queue.unfinished
    assert {rig.heard[uuid].state for uuid in done} == {State.COMPLETE}
    assert all(rig.heard[uuid].state.final for uuid in (held, deleted, taken))
    rig.api.update(held, priority=3)
    rig.advance()
    assert rig.heard[held].runnable


@pytest.mark.parametrize("finishes", [False, True])
def test_a_local_result_overrides_a_poll_that_began_earlier(rig, finishes):
    uuid = rig.api.add()
    rig.start()

    async def delay_the_waiting_list(method, path, params):
        if "Queued" in params.get("filters", ""):
            await asyncio.sleep(2)

    rig.api.after = delay_the_waiting_list
    rig.advance(POLL_S)
    assert rig.lock(uuid)
    if finishes:
        rig.api.update(uuid, state="Cancelled")
        rig.run(rig.queue.finish(uuid, ATTEMPT))
    before = rig.heard[uuid], rig.queue.record(uuid)
    rig.advance(5)
    assert (rig.heard[uuid], rig.queue.record(uuid)) == before


def test_a_failed_poll_drops_nothing_and_shows_as_a_problem(rig):
    uuid = rig.locked()

    async def not_found(*request):
        raise Refusal(404, "no such route")

    rig.api.before = not_found
    rig.advance()
    assert "404" in rig.queue.problem
    assert rig.queue.unfinished[uuid].cancel_reason is None
    rig.api.before = None
    rig.advance()
    assert rig.queue.problem is None


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"mounts": {"/tmp": {"kind": "tmp", "capacity": "big"}}}, "mounts./tmp.capacity"),
        ({"gpu": {"stack": "metal"}}, "runtime_constraints.gpu.stack"),
        ({"ram": -1}, "runtime_constraints.ram"),
    ],
)
def test_an_unreadable_container_is_cancelled_with_the_cause_unless_it_runs(rig, fields, place):
    bad, running, good = rig.api.add(**fields), rig.api.add(**fields), rig.api.add()
    rig.api.lock(running)
    rig.api.update(running, state="Running")
    rig.start()
    assert rig.queue.unfinished.keys() == {running, good}
    assert (rig.state(bad), rig.state(running)) == ("Cancelled", "Running")
    assert place in rig.api.containers[bad]["runtime_status"]["error"]
