import random

import pytest

from dispatcher.model.container import Outcome, Result, TesTask
from dispatcher.model.task_state import TaskState, task_state
from dispatcher.queue.sql import expiry, task_index
from dispatcher.queue.sql.task_index import TaskFilter
from test.queue.support import run, spec, start

LONG = "é" * 300
NAMES = ("", "a", "A", "a b", "a%", "a_c", "abc", "a\\", "a\x7f", "ä", f"{LONG}1", f"{LONG}2")
TAGS = [(key, value) for key in ("k", "k=", LONG) for value in ("", "v", "=v")]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(task_index, "BLOCK", 16)


def matches(task, wanted):
    tags = task.spec.labels
    return (
        task.spec.name.startswith(wanted.name_prefix)
        and wanted.state in (None, task_state(task))
        and all(key in tags and value in ("", tags[key]) for key, value in wanted.tags)
    )


async def test_a_search_finds_what_a_scan_would(queue):
    rng = random.Random(1)
    specs = [
        spec(
            rng.choice(NAMES), labels=dict(rng.sample(TAGS, 2)), tes=TesTask({}) if n % 5 else None
        )
        for n in range(80)
    ]
    made = await queue.submit(specs)
    for container in made[:10]:
        await start(queue, container)
    for container in made[10:40]:
        await run(queue, container, Result(Outcome.EXITED, rng.choice((0, 1))))
    await queue.cancel(made[41].uuid, "enough")
    tasks = [await queue.reader.get(c.uuid) for c in reversed(made) if c.spec.tes]

    searches_that_found = 0
    for _ in range(80):
        state = rng.choice([*TaskState, *[None] * 10])
        wanted = TaskFilter(rng.choice(("", "", *NAMES)), state, rng.sample(TAGS, rng.randrange(3)))
        before, limit = rng.choice((None, rng.randrange(100))), rng.choice((1, 5, 100))
        older = [task for task in tasks if before is None or task.sequence < before]
        expected = [(t.sequence, t.uuid, task_state(t)) for t in older if matches(t, wanted)]
        assert await queue.reader.tasks.find(wanted, limit, before) == expected[:limit], wanted
        searches_that_found += bool(expected)
    assert searches_that_found > 20


async def test_a_deleted_task_leaves_no_term(store, queue):
    [task] = await queue.submit([spec("a", labels={"k": "v"}, tes=TesTask({}))])
    done = await run(queue, task)
    assert len(await store.sql("SELECT * FROM task_terms")) == 4
    await store.database.transact(lambda connection: expiry.delete(connection, [done]))
    assert await store.sql("SELECT * FROM task_terms") == []
