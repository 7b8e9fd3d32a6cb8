import asyncio
from dataclasses import replace

import pytest

from dispatcher.model.container import Outcome, Result, State, Stream
from dispatcher.model.errors import Conflict, StorageError
from dispatcher.model.instance import InstanceRecord
from dispatcher.queue.rerun import Amendment
from dispatcher.queue.sql import expiry
from dispatcher.queue.sql.instances import SqlRecords
from dispatcher.service.retention import Retention
from dispatcher.storage.logs import FileLogs
from test.queue.support import InlineExecutor, Store, next_attempt, run, spec

FAILURE = Result(Outcome.EXITED, 1)


@pytest.fixture
async def store(tmp_path, monkeypatch):
    monkeypatch.setattr(expiry, "BATCH", 2)
    store = await Store(tmp_path / "queue.db").open()
    store.logs = FileLogs(tmp_path / "logs", InlineExecutor())
    yield store
    await store.close()


def retention(store, keep_s=0):
    return Retention(store.database, store.queue, store.logs, lambda: keep_s, lambda: store.now)


async def sweep(store, cutoff=1500):
    await retention(store).sweep(cutoff)
    page = await store.queue.reader.search()
    assert page.total == len(page.items)
    return [container.spec.name for container in page.items]


async def finished(store, *specs, result=None, **options):
    containers = await store.queue.submit(specs, **options)
    for container in containers:
        attempt = replace(next_attempt(container), id=container.uuid)
        await store.queue.lock(store.queue.unfinished[container.uuid], attempt)
        await store.logs.append(attempt.id, Stream.STDOUT, 0, b"log")
        ended = replace(attempt, result=result or Result(Outcome.EXITED, 0))
        await store.queue.finish(container.uuid, ended)
    return containers


def log_files(store):
    return [path.stem for path in (store.path.parent / "logs").rglob("*.stdout")]


async def test_old_containers_go_with_their_logs_and_keys_and_counts_stay_right(store):
    for n in range(3):
        await finished(store, *[spec("old")] * 3, idempotency_key=f"old {n}")
    [late] = await store.queue.submit([spec("late")])
    store.now = 2000
    await run(store.queue, late)
    [new] = await finished(store, spec("new"), idempotency_key="new")
    assert await sweep(store) == ["late", "new"]
    assert log_files(store) == [new.uuid]
    assert await store.sql("SELECT key FROM idempotency_keys") == [("new",)]
    assert len((await store.queue.reader.submissions()).items) == 2
    assert (await (await store.restart()).reader.count_by_state())[State.COMPLETE] == 2


async def test_it_is_off_by_default_and_runs_by_itself_when_set(store):
    await finished(store, spec("old"))
    store.now = 10**9
    off = asyncio.create_task(retention(store).run())
    for _ in range(200):
        await asyncio.sleep(0)
    assert (await store.queue.reader.search()).total == 1
    on = asyncio.create_task(retention(store, 60).run())
    async with asyncio.timeout(30):
        while (await store.queue.reader.search()).total:
            await asyncio.sleep(0)
    off.cancel()
    on.cancel()


async def test_what_unfinished_work_needs_is_kept(store):
    [parent] = await finished(store, spec("parent"))
    [aunt] = await finished(store, spec("aunt"))
    [failed] = await finished(store, spec("failed"), result=FAILURE)
    await finished(store, spec("unneeded"))
    await store.queue.submit([spec("child", parent.uuid)])
    done, _ = await store.queue.submit([spec("done", aunt.uuid), spec("sibling")])
    await run(store.queue, done, FAILURE)
    await store.queue.rerun(failed.submission, amendment=Amendment())
    assert await sweep(store) == ["parent", "aunt", "failed", "child", "done", "sibling", "failed"]
    for kept in parent, aunt, failed:
        assert (await store.queue.reader.submission(kept.submission)).submission.size == 1
    assert sorted(log_files(store)) == sorted([parent.uuid, aunt.uuid, failed.uuid])


@pytest.mark.parametrize("steps", range(0, 40, 2))
async def test_a_child_that_is_accepted_during_a_sweep_keeps_its_parent(store, steps):
    [parent] = await finished(store, spec("parent"))
    sweeping = asyncio.create_task(retention(store).sweep(1500))
    for _ in range(steps):
        await asyncio.sleep(0)
    child = store.queue.submit([spec("child", parent.uuid)])
    [accepted, _] = await asyncio.gather(child, sweeping, return_exceptions=True)
    assert await sweep(store) == (["parent", "child"] if isinstance(accepted, list) else [])


@pytest.mark.parametrize("transactions", range(9))
async def test_a_sweep_that_is_cut_off_is_finished_by_the_next(store, transactions):
    await finished(store, *[spec("old")] * 5, idempotency_key="key")
    left, transact = iter(range(transactions)), store.database.transact

    async def failing(work):
        if next(left, None) is None:
            raise StorageError("cut off")
        return await transact(work)

    store.database.transact = failing
    with pytest.raises(StorageError):
        await sweep(store)
    await store.restart()
    await sweep(store, cutoff=0)
    assert (await sweep(store), log_files(store)) == ([], [])
    assert await store.sql("SELECT name FROM settings WHERE name LIKE 'condemned%'") == []


async def test_a_sequence_is_never_used_again(store):
    [old] = await finished(store, spec("old"))
    await sweep(store)
    [new] = await (await store.restart()).submit([spec()])
    assert new.sequence > old.sequence


async def test_a_rerun_whose_parent_is_deleted_says_so(store):
    [parent] = await finished(store, spec("parent"))
    store.now = 2000
    [child] = await finished(store, spec("child", parent.uuid), result=FAILURE)
    assert await sweep(store) == ["child"]
    with pytest.raises(Conflict, match=f"{parent.uuid}, which Dispatch.Retention has deleted"):
        await store.queue.rerun(child.submission, amendment=Amendment())


async def test_only_instances_that_are_long_gone_are_forgotten(store):
    records = await SqlRecords.open(store.database, "set")
    for token, gone_at in [("a", 1), ("b", 2), ("c", 3), ("recent", 1600), ("live", None)]:
        await records.save(InstanceRecord(token, token, "small", 1, 0, gone_at=gone_at))
    used = await records.clouds_used()
    await sweep(store)
    assert await store.sql("SELECT token FROM instances ORDER BY 1") == [("live",), ("recent",)]
    assert await records.clouds_used() == used


async def test_a_users_total_loses_what_is_deleted(store):
    await finished(store, *[spec("old")] * 3, owner="ann")
    store.now = 2000
    await finished(store, spec("new"), owner="ann")
    await sweep(store)
    assert [(await store.queue.reader.search(owner=name)).total for name in ("ann", "admin")] == [
        1,
        0,
    ]
