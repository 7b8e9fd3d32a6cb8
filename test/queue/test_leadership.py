import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from dispatcher.model.errors import Deposed, Occupied, StorageError
from dispatcher.model.instance import InstanceRecord
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import SqlRecords
from test.queue.conftest import postgres_only
from test.queue.support import InlineExecutor, Store, spec, start


def expire_lease(place):
    if isinstance(place, str):
        with psycopg.connect(place) as connection:
            ended = "split_part(value, ' ', 1) || ' 0'"
            connection.execute(f"UPDATE settings SET value = {ended} WHERE name = 'leader'")


async def test_the_epoch_rises_and_is_never_below_the_time(place):
    epochs = []
    for now in (5000.0, 5000.0, 10.0, 9000.0):
        database = await Database.open(place, InlineExecutor())
        await database.lead(clock=lambda now=now: now)
        epochs.append(database.epoch)
        await database.close()
    assert epochs == [5_000_000, 5_000_001, 5_000_002, 9_000_000]


async def test_a_stale_owners_writes_are_refused(store, queue, place):
    [container] = await queue.submit([spec()])
    records = await SqlRecords.open(store.database, "set")
    expire_lease(place)
    successor = await Store(place).open()
    with pytest.raises(Deposed):
        await start(queue, container)
    with pytest.raises(Deposed):
        await records.save(InstanceRecord("token", "cloud", "small", 0.5, 10.0))
    await store.close()
    assert (await successor.second_queue()).unfinished == {container.uuid: container}
    assert await (await SqlRecords.open(successor.database, "")).live() == []
    await start(successor.queue, container)
    await successor.close()


async def test_a_command_beside_the_leader_does_not_depose_it(queue, place):
    beside = await Database.open(place, InlineExecutor())
    await (await SqlRecords.open(beside, "set")).note_cloudtest("cloud", "ec2")
    await beside.close()
    assert await queue.submit([spec()])


@pytest.mark.real
@postgres_only
async def test_a_running_lease_is_not_taken(store, place):
    rival = await Database.open(place, InlineExecutor())
    with pytest.raises(Occupied):
        await rival.lead()
    await store.close()
    await rival.lead()
    await rival.close()


@pytest.mark.real
@postgres_only
async def test_an_open_transaction_neither_blocks_the_successor_nor_commits(store, queue, place):
    [container] = await queue.submit([spec()])

    async def take_over():
        successor = await Store(place).open()
        await successor.queue.update(container.uuid, priority=7)
        await successor.close()

    def freeze_half_way(connection):
        connection.exec_driver_sql("UPDATE containers SET state = 'Cancelled'")
        expire_lease(place)
        with ThreadPoolExecutor(1) as elsewhere:
            elsewhere.submit(asyncio.run, take_over()).result(30)

    with pytest.raises((Deposed, StorageError)):
        await store.database.transact(freeze_half_way)
    assert (await store.restart()).unfinished[container.uuid].spec.priority == 7


@pytest.mark.real
@postgres_only
async def test_a_leader_stops_by_its_own_clock_while_the_lease_still_runs(place):
    database = await Database.open(place, InlineExecutor())
    await database.lead(lease_s=2)
    time.sleep(1.6)  # The loop hangs, so nothing is renewed and no timer fires.
    with pytest.raises(Deposed, match="could not renew"):
        database.require_lead()
    told = asyncio.Event()
    database.when_deposed(told.set)
    await asyncio.wait_for(told.wait(), 30)
    await database.close()
