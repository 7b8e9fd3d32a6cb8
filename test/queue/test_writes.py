"""Batches, failed commits and idempotency keys."""

import asyncio
import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from dispatcher.model.container import Outcome, Result, State
from dispatcher.model.errors import Conflict, InvalidInput, StorageError
from test.queue.support import LOST, SUCCESS, Store, next_attempt, run, spec, start

REFUSE_COUNTS = (
    "CREATE TRIGGER refuse BEFORE UPDATE ON finished_counts BEGIN SELECT RAISE(ABORT, 'no'); END"
)


async def test_uuids_have_their_form_and_survive_a_repeated_seed(store, queue):
    [first] = await queue.submit([spec()])
    [second] = await (await store.restart()).submit([spec()])
    assert re.fullmatch("zzzzz-dz642-[a-z0-9]{15}", first.uuid)
    assert first.uuid != second.uuid
    assert first.sequence < second.sequence
    other = await Store(None).open()
    assert await other.queue.submit([spec()]) == [first]
    await other.close()


async def test_a_batch_applies_in_call_order_and_a_refusal_spoils_no_other(store, queue):
    [container] = await queue.submit([spec()])
    locked, relocked, resized, invalid, [added] = await asyncio.gather(
        queue.lock(container, next_attempt(container)),
        queue.lock(container, next_attempt(container)),
        queue.update(container.uuid, gpus=1),
        queue.submit([spec(), spec("", "nothing")]),
        queue.submit([spec()]),
        return_exceptions=True,
    )
    assert (locked, relocked, type(resized), type(invalid)) == (True, False, Conflict, InvalidInput)
    assert [[c.uuid for c in commit] for commit in store.commits[1:]] == [
        [container.uuid, added.uuid]
    ]


async def test_nothing_shows_before_the_commit_which_a_cancelled_caller_does_not_stop(store, queue):
    store.executor.hold()
    impatient = asyncio.create_task(queue.submit([spec("a")]))
    patient = asyncio.create_task(queue.submit([spec("b")]))
    while not store.executor.held:
        await asyncio.sleep(0)
    seen_early = (dict(queue.unfinished), list(store.commits), patient.done())
    impatient.cancel()
    store.executor.release()
    await patient
    assert seen_early == ({}, [], False)
    assert [c.spec.name for c in queue.unfinished.values()] == ["a", "b"]
    assert (await store.restart()).unfinished == queue.unfinished


async def test_a_failed_commit_changes_nothing_and_may_be_repeated(store, queue):
    parent, child = await queue.submit([spec("parent"), spec("child", "parent")])
    attempt = replace(await start(queue, parent), result=SUCCESS)
    before = dict(queue.unfinished), await queue.reader.count_by_state(), len(store.commits)

    def writes():
        return asyncio.gather(
            queue.submit([spec("", parent.uuid)], idempotency_key="key"),
            queue.finish(parent.uuid, attempt),
            return_exceptions=True,
        )

    await store.refuse_updates("finished_counts")
    assert [type(answer) for answer in await writes()] == [StorageError, StorageError]
    assert (queue.unfinished, await queue.reader.count_by_state(), len(store.commits)) == before
    assert (await store.second_queue()).unfinished == queue.unfinished
    await store.allow_updates()
    [late], _ = await writes()
    assert [c.uuid for c in queue.unfinished.values() if c.runnable] == [child.uuid, late.uuid]


async def test_a_failing_listener_harms_no_one(queue):
    heard = []
    queue.subscribe(lambda changed: 1 / 0)
    unsubscribe = queue.subscribe(heard.extend)
    submitted = await queue.submit([spec()])
    unsubscribe()
    await queue.submit([spec()])
    assert heard == submitted


async def test_close_finishes_earlier_writes_and_refuses_later_ones(queue):
    earlier = asyncio.create_task(queue.submit([spec()]))
    await asyncio.sleep(0)
    await queue.close()
    assert len(queue.unfinished) == 1
    await earlier
    with pytest.raises(StorageError, match="closed"):
        await queue.submit([spec()])


async def test_an_idempotency_key_holds_at_once_and_after_a_restart(store, queue):
    specs = [spec("a", labels={"x": "1", "y": "2"}), spec("b", "a")]
    first, repeat, foreign = await asyncio.gather(
        queue.submit(specs, idempotency_key="key"),
        queue.submit(specs, idempotency_key="key"),
        queue.submit(specs, idempotency_key="key", owner="lab"),
    )
    assert first == repeat
    assert foreign[0].uuid != first[0].uuid
    await run(queue, first[0])

    queue = await store.restart()
    specs[0] = spec("a", labels={"y": "2", "x": "1"})
    repeat = await queue.submit(specs, idempotency_key="key")
    assert [(c.uuid, c.state) for c in repeat] == [
        (first[0].uuid, State.COMPLETE),
        (first[1].uuid, State.QUEUED),
    ]
    with pytest.raises(Conflict, match="'key'"):
        await queue.submit(specs[:1], idempotency_key="key")
    assert (await queue.reader.search()).total == 4


async def test_a_refused_request_does_not_use_up_its_key(queue):
    with pytest.raises(InvalidInput):
        await queue.submit([spec("a", "a")], idempotency_key="key")
    assert await queue.submit([spec("a")], idempotency_key="key")


def random_write(rng, queue, known):
    if not queue.unfinished or rng.random() < 0.15:
        parents = rng.sample(list(known)[-8:], min(len(known), rng.randrange(3)))
        return queue.submit([spec("b", "a", *parents[1:]), spec("a", *parents[:1]), spec("a")])
    container = rng.choice(list(queue.unfinished.values()))
    attempt = container.open_attempt
    if rng.random() < 0.04:
        return queue.cancel(container.uuid, "stop")
    if rng.random() < 0.1:
        return queue.update(container.uuid, priority=rng.randrange(4))
    if attempt is None:
        return queue.lock(container, next_attempt(container))
    if rng.random() < 0.2:
        return queue.unlock(container.uuid, attempt.id)
    result = rng.choice([SUCCESS] * 6 + [LOST, Result(Outcome.EXITED, 1)])
    return queue.finish(container.uuid, replace(attempt, result=result))


@pytest.mark.parametrize("seed", range(8))
async def test_memory_rows_and_listeners_agree_after_any_batches(seed):
    rng, store, known = random.Random(seed), await Store(None).open(), {}
    queue = store.queue
    queue.subscribe(lambda changed: known.update((c.uuid, c) for c in changed))
    for _ in range(50):
        await store.sql(REFUSE_COUNTS if rng.random() < 0.1 else "SELECT 1")
        for task in [asyncio.create_task(random_write(rng, queue, known)) for _ in range(10)]:
            with suppress(Conflict, StorageError):
                await task
        await store.sql("DROP TRIGGER IF EXISTS refuse")
        for container in queue.unfinished.values():
            parents = [known[uuid] for uuid in container.spec.after]
            assert all(p.exit_code == 0 for p in parents if p.state.final)
            assert container.unmet_dependencies == sum(not p.state.final for p in parents)

    reopened = await store.second_queue()
    assert reopened.unfinished == queue.unfinished
    assert (await reopened.reader.search(limit=1000)).items == list(known.values())
    counts = Counter(c.state for c in known.values())
    assert Counter(await reopened.reader.count_by_state()) == counts
    assert Counter(await queue.reader.count_by_state()) == counts
    assert counts[State.COMPLETE] and counts[State.CANCELLED]
    await store.close()
