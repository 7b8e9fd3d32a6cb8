"""The index of successes, on SQLite and PostgreSQL."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dispatcher.model.container import Outcome, Result, Step
from dispatcher.queue import reuse
from dispatcher.queue.sql import expiry
from dispatcher.scheduler.reuse.images import TagCheck
from dispatcher.service.stores import database_place
from dispatcher.worker.ssh.wire import TEXT_MAX
from test.queue.conftest import place, store  # noqa: F401
from test.queue.support import SUCCESS, Store, next_attempt, run, spec
from test.service.test_backup import back_up, config_in, restore

ODD = spec("\udcff\0'%", reuse=True)
A, B = ("sha256:" + letter * 64 for letter in "ab")


async def succeed(queue, asked=ODD, result=SUCCESS):
    [container] = await queue.submit([asked])
    return await run(queue, container, result)


async def found(queue, container):
    term = reuse.term(container, ())
    success = (await queue.successes.find([term])).get(term)
    return success and success.original


async def expire(store, *containers):  # noqa: F811
    await store.database.transact(lambda connection: expiry.delete(connection, containers))


async def test_the_latest_success_is_found_and_goes_with_its_container(store):  # noqa: F811
    older, newer = await succeed(store.queue), await succeed(store.queue)
    await succeed(store.queue, result=Result(Outcome.EXITED, 1))
    queue = await store.restart()
    await expire(store, older)
    assert (await found(queue, older)).uuid == newer.uuid
    await expire(store, newer)
    assert await store.sql("SELECT * FROM successes") == []


async def test_a_reused_container_keeps_the_success_alive(store):  # noqa: F811
    queue = store.queue
    first = await succeed(queue)
    [second] = await queue.submit([ODD])
    await queue.settle_reuse([(second, await found(queue, second))])
    await expire(store, first)
    assert await found(queue, second) == reuse.original_of(first)


@pytest.mark.parametrize("later, objects", [(A, False), (B, True)])
async def test_any_later_attempt_tells_that_a_tag_has_moved(store, later, objects):  # noqa: F811
    queue, tag = store.queue, "docker.io/library/tool:latest"

    async def attempt(at, image, result):
        asked = replace(ODD, steps=(Step(("true",), image=image),))
        [container] = await queue.submit([asked], owner=f"user{at}")
        opened = replace(next_attempt(container), locked_at=at)
        await queue.lock(container, opened)
        await queue.finish(container.uuid, replace(opened, finished_at=at + 1, result=result))
        return await queue.reader.get(container.uuid)

    await attempt(10, "tool", replace(SUCCESS, image_digest=B))
    success = await attempt(20, "tool", replace(SUCCESS, image_digest=A))
    await attempt(30, tag, Result(Outcome.OOM, image_digest=later))
    seen = await queue.successes.sightings([tag])
    check = TagCheck(SimpleNamespace(workers=list), SimpleNamespace(clock=float), None)
    assert bool(await check.objection(tag, seen, success, reuse.original_of(success))) == objects


async def test_successes_come_back_from_a_backup(tmp_path):
    old, new = config_in(tmp_path / "old"), config_in(tmp_path / "new")
    kept = await Store(database_place(old)).open()
    success = await succeed(kept.queue)
    await kept.close()
    back_up(old, tmp_path / "backup.zip")
    restore(new, tmp_path / "backup.zip")
    restored = await Store(database_place(new)).open()
    assert await found(restored.queue, success) == reuse.original_of(success)
    await restored.close()


async def test_a_nodes_longest_digest_is_stored(store):  # noqa: F811
    """PostgreSQL limits the size of an index's entry, and the commit would fail for ever."""
    letters = random.Random(0).choices(range(0x20000, 0x2A000), k=TEXT_MAX)
    asked = replace(spec(), steps=(Step(("true",), image="images.example.org/tool:1"),))
    result = replace(SUCCESS, image_digest="".join(map(chr, letters)))
    assert (await succeed(store.queue, asked, result)).succeeded
