import pytest

from dispatcher.model.container import State
from dispatcher.model.errors import InvalidInput
from test.queue.conftest import sqlite_only
from test.queue.support import run, spec, start


async def fill(queue, size):
    containers = await queue.submit([spec("ab"[i % 2]) for i in range(size)])
    await run(queue, containers[0])
    await start(queue, containers[1])
    await queue.cancel(containers[4].uuid, "stop")
    return [await queue.reader.get(container.uuid) for container in containers]


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("states", [(), (State.QUEUED, State.COMPLETE, State.QUEUED)])
@pytest.mark.parametrize("name", [None, "a", "\udcff"])
@pytest.mark.parametrize("one_submission", [False, True])
async def test_pages_hold_each_match_once(queue, newest_first, states, name, one_submission):
    everything = await fill(queue, 6) + await fill(queue, 6)
    submission = everything[0].submission if one_submission else None
    expected = [
        c
        for c in everything[:: -1 if newest_first else 1]
        if c.state in (states or State)
        and name in (None, c.spec.name)
        and submission in (None, c.submission)
    ]
    wanted = {"states": states, "name": name, "submission": submission}
    cursor = None
    for offset in range(0, len(expected) or 1, 3):
        page = await queue.reader.search(
            **wanted, limit=3, cursor=cursor, newest_first=newest_first
        )
        assert (page.items, page.total) == (expected[offset : offset + 3], len(expected))
        cursor = page.next
    assert cursor is None


async def test_counts_of_one_submission(queue):
    await fill(queue, 5)
    submission = (await fill(queue, 6))[0].submission
    assert await queue.reader.count_by_state(submission) == dict(
        zip(State, [3, 1, 0, 1, 1], strict=True)
    )


@pytest.mark.parametrize("cursor", ["", "x", "-1", "9" * 30, "²"])
async def test_a_made_up_cursor_is_refused(queue, cursor):
    with pytest.raises(InvalidInput, match=r"^cursor:"):
        await queue.reader.search(cursor=cursor)


@sqlite_only
async def test_finished_rows_add_no_work_to_a_start_or_a_page(store, queue):
    first = (await fill(queue, 6))[0]

    async def add_finished(count):
        for container in await queue.submit([spec("root")] + [spec("old", "root")] * count):
            if container.spec.name == "root":
                await queue.cancel(container.uuid, "stop")

    async def sqlite_steps():
        steps = []
        raw = await store.database.transact(lambda c: c.connection.driver_connection)
        raw.set_progress_handler(lambda: steps.append(None), 1)
        reopened = await store.second_queue()
        for wanted in ({}, {"states": [State.QUEUED]}, {"name": "a"}, {"cursor": "20"}):
            await reopened.reader.search(limit=5, **wanted)
            await reopened.reader.search(limit=5, newest_first=True, **wanted)
        await reopened.reader.search(submission=first.submission)
        await reopened.reader.search(submission=first.submission, name="a")
        await reopened.reader.get(first.uuid)
        raw.set_progress_handler(None, 1)
        return len(steps)

    await add_finished(50)
    few = await sqlite_steps()
    await add_finished(5000)
    assert await sqlite_steps() < few * 1.2
