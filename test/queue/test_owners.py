import asyncio

import pytest
import sqlalchemy as sa

from dispatcher.model.container import State
from dispatcher.queue.sql import listing
from test.queue.conftest import sqlite_only
from test.queue.support import run, spec


async def totals(queue):
    return {
        (owner, state.value): page.total
        for owner in ("admin", "ann", "bob")
        for state in State
        if (page := await queue.reader.search(owner=owner, states=[state])).total or page.items
        if len(page.items) == page.total
    }


async def test_each_owners_totals_hold_through_a_restart(store):
    queue = store.queue
    for owner, count in (("admin", 2), ("ann", 3), ("bob", 1)):
        first, *_ = await queue.submit([spec("x")] * count, owner=owner)
        await run(queue, first)
    expected = {(owner, "Complete"): 1 for owner in ("admin", "ann", "bob")}
    expected |= {("admin", "Queued"): 1, ("ann", "Queued"): 2}
    assert await totals(queue) == expected
    queue = await store.restart()
    assert await totals(queue) == expected
    assert (await queue.reader.search(owner="ann", name="x")).total == 3
    assert [s.submission.size for s in (await queue.reader.submissions(owner="ann")).items] == [3]


@sqlite_only
async def test_a_users_listing_reads_no_row_of_another(store):
    await store.queue.submit([spec("x")], owner="ann")
    asked = []

    def note(connection, cursor, statement, parameters, *_):
        if "owner = ?" in statement:
            asked.append((statement, parameters))

    def plans(connection):
        explain = connection.exec_driver_sql
        return {explain(f"EXPLAIN QUERY PLAN {text}", values).one()[3] for text, values in asked}

    engine = await store.database.transact(lambda connection: connection)
    sa.event.listen(engine, "before_cursor_execute", note)
    await store.queue.reader.search(owner="ann")
    await store.queue.reader.search(owner="ann", name="x")
    await store.queue.reader.submissions(owner="ann")
    sa.event.remove(engine, "before_cursor_execute", note)
    assert {plan.partition("INDEX ")[2] for plan in await store.database.transact(plans)} == {
        "containers_by_owner (owner=? AND state=?)",
        "containers_by_owner_and_name (owner=? AND name=? AND state=?)",
        "submissions_by_owner (owner=?)",
    }


@pytest.mark.parametrize(("name", "newest_first"), [(None, False), (None, True), ("x", True)])
async def test_the_admins_rows_are_found_among_others(queue, monkeypatch, name, newest_first):
    monkeypatch.setattr(listing, "STRETCH", 4)
    own = []
    for others in (9, 0, 5):
        made = await queue.submit([spec("x"), spec("y"), spec("x")])
        await run(queue, made[0])
        own += [c.uuid for c in made if name in (None, c.spec.name)]
        await queue.submit([spec("x")] * (1 + others), owner="ann")
    found, asked = [], {"owner": "admin", "name": name, "newest_first": newest_first, "limit": 2}
    page = None
    while page is None or page.next:
        page = await queue.reader.search(cursor=page and page.next, **asked)
        assert page.total == len(own)
        found += [container.uuid for container in page.items]
    assert found == (own[::-1] if newest_first else own)


async def test_commits_go_on_while_the_admins_rows_are_sought(queue, monkeypatch):
    monkeypatch.setattr(listing, "STRETCH", 1)
    await queue.submit([spec("x")] * 200, owner="ann")
    [own] = await queue.submit([spec("x")])
    search = asyncio.create_task(queue.reader.search(owner="admin"))
    await asyncio.sleep(0)
    await queue.submit([spec("x")], owner="ann")
    assert not search.done()
    assert (await search).items == [own]
