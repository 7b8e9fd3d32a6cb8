import math
from functools import partial

from dispatcher.queue.sql import spending
from dispatcher.queue.sql.spending import StoredSpending, UnsettledHistory, spans_of
from test.queue.support import run, spec, start


async def test_stored_sums_come_back_and_only_their_spans_are_read(store, queue):
    settled, ended, later = await queue.submit([spec("settled"), spec("ended"), spec("later")])
    await run(queue, settled)
    sums = StoredSpending(store.now, {"ann": 10**20}, spans_of([ended.sequence], later.sequence))
    await store.database.transact(partial(spending.save, sums))
    assert await store.database.transact(spending.load) == sums
    await run(queue, ended)
    await start(queue, later)
    history = UnsettledHistory(store.database, sums.unsettled, dict(queue.unfinished))
    found = [c.spec.name async for page in history.containers(0, math.inf) for c in page]
    assert sorted(found) == ["ended", "later"]
