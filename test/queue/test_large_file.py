"""A start does not read all of a large SQLite file; `check` and `backup` do."""

import sqlite3
from contextlib import closing

import pytest

from dispatcher.model.errors import StorageError
from dispatcher.queue.sql import schema, sqlite
from test.queue.conftest import sqlite_only
from test.queue.support import run, spec

PAGE_BYTES = 4096


@pytest.fixture
async def path(store, monkeypatch):
    """A closed database of 300 finished containers, which counts as large."""
    made = await store.queue.submit([spec(f"job-{number}") for number in range(300)])
    await store.queue.cancel_submission(made[0].submission, "over")
    assert await store.queue.reader.history.damage() is None
    await store.close()
    with closing(sqlite3.connect(store.path)) as connection:
        connection.execute("VACUUM")
    monkeypatch.setattr(sqlite, "SCANNED_BYTES_MAX", 0)
    return store.path


def spoil_the_row_of(path, name):
    data = bytearray(path.read_bytes())
    start = data.index(f'"{name}"'.encode()) // PAGE_BYTES * PAGE_BYTES
    data[start : start + PAGE_BYTES] = b"x" * PAGE_BYTES
    path.write_bytes(data)


@sqlite_only
async def test_damage_deep_in_the_history_is_left_to_the_full_scan(store, path):
    spoil_the_row_of(path, "job-150")
    with pytest.raises(StorageError, match="damaged"), sqlite.storage_errors("it"):
        sqlite.open_engine(path, "it")
    await store.open()
    assert "is damaged" in await store.queue.reader.history.damage()
    with pytest.raises(StorageError, match="damaged"):
        await store.queue.reader.search(name="job-150")


@pytest.mark.parametrize(
    ("name", "migrates"), [("job-1", False), ("job-299", False), ("job-150", True)]
)
@sqlite_only
async def test_damage_at_an_end_or_before_a_migration_is_refused(
    store, path, monkeypatch, name, migrates
):
    if migrates:
        monkeypatch.setattr(schema, "REVISIONS", (*schema.REVISIONS, "later"))
    spoil_the_row_of(path, name)
    before = path.read_bytes()
    with pytest.raises(StorageError, match="damaged"):
        await store.open()
    await store.database.close()
    assert path.read_bytes() == before


@sqlite_only
async def test_a_start_and_a_run_take_no_more_steps_with_a_longer_history(store, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(None), 1)
        return connection

    async def steps_after(finished):
        made = await store.queue.submit([spec()] * finished)
        await store.queue.cancel_submission(made[0].submission, "over")
        steps.clear()
        queue = await store.restart()
        await run(queue, *await queue.submit([spec()]))
        await queue.reader.search(limit=5)
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting)
    monkeypatch.setattr(sqlite, "SCANNED_BYTES_MAX", 0)
    few = await steps_after(10)
    assert 0 < await steps_after(500) < few + 100
