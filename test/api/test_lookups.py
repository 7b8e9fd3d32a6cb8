import asyncio

from dispatcher.api.lookups import Lookups
from dispatcher.model.errors import NotFound
from test.queue.support import Store, run, spec


async def test_reads_at_once_share_a_transaction_and_each_gets_its_own_answer(tmp_path):
    store = await Store(tmp_path / "queue.db").open()
    waiting, *others = await store.queue.submit([spec()] * 4)
    known = [waiting, *[await run(store.queue, container) for container in others]]
    lookups = Lookups(store.queue)
    store.executor.hold()
    uuids = ["unknown", *(container.uuid for container in known * 2)]
    answers = asyncio.gather(*map(lookups.get, uuids), return_exceptions=True)
    for _ in range(10):
        await asyncio.sleep(0)
    transactions = len(store.executor.held)
    store.executor.release()
    missing, *found = await answers
    await store.close()
    assert isinstance(missing, NotFound)
    assert (found, transactions) == (known * 2, 1)
