import sqlalchemy as sa

from dispatcher.model.container import State
from test.queue.conftest import sqlite_only
from test.queue.support import run, spec


async def totals(queue):
    return {
        (owner, state.value): page.total
        for owner in ("admin", "ann", "bob")
        for state in State
        if (page := await queue.search(owner=owner, states=[state])).total or page.items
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
    assert (await queue.search(owner="ann", name="x")).total == 3
    assert [s.submission.size for s in (await queue.submissions(owner="ann")).items] == [3]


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
    await store.queue.search(owner="ann")
    await store.queue.search(owner="ann", name="x")
    await store.queue.submissions(owner="ann")
    sa.event.remove(engine, "before_cursor_execute", note)
    assert {plan.partition("INDEX ")[2] for plan in await store.database.transact(plans)} == {
        "containers_by_owner (owner=? AND state=?)",
        "containers_by_owner_and_name (owner=? AND name=? AND state=?)",
        "submissions_by_owner (owner=?)",
    }
