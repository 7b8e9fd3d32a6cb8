import asyncio
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from dispatcher.model.container import Outcome, Result, Spec, Step
from dispatcher.model.errors import StorageError
from dispatcher.model.instance import InstanceRecord, Intent
from dispatcher.queue import codec
from dispatcher.queue.sql import schema, tables
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.instances import SqlRecords
from test.queue.conftest import sqlite_only
from test.queue.support import InlineExecutor, Store, run, spec


async def test_the_migrations_make_the_tables(store):
    differences = await store.database.transact(
        lambda connection: compare_metadata(MigrationContext.configure(connection), tables.metadata)
    )
    if isinstance(store.path, str):
        by_prefix = "containers_by_name", "containers_by_owner_and_name"
        differences = [found for found in differences if found[1].name not in by_prefix]
    assert differences == []
    scripts = ScriptDirectory(str(schema.MIGRATIONS)).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == schema.REVISIONS


def test_a_new_file_is_just_what_the_migrations_make():
    def dump(make):
        with sa.create_engine("sqlite://").begin() as connection:
            make(connection)
            # A column that was added later differs in its spacing.
            return sorted(" ".join(sql.split()) for sql in connection.connection.iterdump())

    assert dump(lambda new: schema.migrate(new, "new")) == dump(
        lambda migrated: schema.upgrade(migrated, "head")
    )


@sqlite_only
async def test_the_file_is_private_and_commits_are_synced(store):
    assert await store.sql("PRAGMA journal_mode") == [("wal",)]
    assert await store.sql("PRAGMA synchronous") == [(2,)]
    assert {file.stat().st_mode & 0o777 for file in store.path.parent.iterdir()} == {0o600}


async def test_an_interrupted_migration_leaves_nothing_behind(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(schema._version, "create", lambda *_: 1 / 0)
        await Store(tmp_path / "queue.db").open()
    store = await Store(tmp_path / "queue.db").open()
    assert await store.queue.submit([spec()])
    await store.close()


@sqlite_only
async def test_an_acknowledged_container_survives_a_kill_and_alembic_stays_unloaded(store):
    await store.close()
    script = """
import asyncio, os, pathlib, sys
from test.queue.support import Store, spec
async def main():
    store = await Store(pathlib.Path(sys.argv[1])).open()
    await store.queue.submit([spec(f"alembic: {'alembic' in sys.modules}")])
    os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", script, store.path]).returncode == -9
    await store.open()
    assert [c.spec.name for c in store.queue.unfinished.values()] == ["alembic: False"]


def executing(statement):
    def spoil(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(statement)

    return spoil


def overwriting(offset):
    def spoil(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(b"garbage!" * 512)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (executing("UPDATE alembic_version SET version_num = '9999'"), "'9999', from a newer"),
        (executing("DROP TABLE alembic_version"), "not a crunch-dispatch database"),
        (executing("DELETE FROM alembic_version"), "damaged"),
        (executing("DROP TABLE instances"), "damaged .*instances"),
        (executing("UPDATE containers SET spec = '{'"), "damaged .*zzzzz-dz642-"),
        (executing("UPDATE containers SET progress = '[]'"), "damaged .*zzzzz-dz642-"),
        (overwriting(0), "damaged"),
        (overwriting(4096 * 4), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
    ],
)
@sqlite_only
async def test_a_newer_or_damaged_database_is_refused_and_untouched(store, spoil, cause):
    await store.queue.submit([spec()] * 20)
    await store.close()
    spoil(store.path)
    before = store.path.read_bytes()
    with pytest.raises(StorageError, match=cause) as refusal:
        await store.open()
    await store.database.close()
    assert str(store.path) in str(refusal.value)
    assert store.path.read_bytes() == before


@pytest.mark.parametrize("emptied", [False, True])
@sqlite_only
async def test_the_log_of_a_refused_database_is_untouched_too(store, tmp_path, emptied):
    await store.sql("UPDATE alembic_version SET version_num = '9999'")
    crashed = shutil.copytree(store.path.parent, tmp_path / "crashed")
    files = [crashed / "queue.db", crashed / "queue.db-wal"]
    if emptied:
        files[0].write_bytes(b"")
    before = [file.read_bytes() for file in files]
    with pytest.raises(StorageError, match="damaged" if emptied else "newer"):
        await Database.open(files[0], InlineExecutor())
    assert [file.read_bytes() for file in files] == before


async def test_any_text_is_stored_unchanged(store, queue):
    text = "\udcff\0é😀\\u0041'\n"
    odd = replace(spec(text, labels={text: text}), steps=(Step((text, ""), {text: text}),))
    [container] = await queue.submit([odd], owner=text, idempotency_key=text)
    await run(queue, container, Result(Outcome.START_FAILED, message=text))
    [stored] = (await (await store.restart()).reader.search(name=text)).items
    assert (stored.spec, stored.owner, stored.message) == (odd, text, text)


def test_a_field_added_later_needs_only_a_default():
    @dataclass(frozen=True, slots=True)
    class LaterSpec(Spec):
        later_steps: tuple[Step, ...] = ()

    old = spec("a")
    upgraded = codec.decode(LaterSpec, codec.encode(old))
    assert (upgraded.steps, upgraded.later_steps) == (old.steps, ())
    assert codec.fingerprint(upgraded) == codec.fingerprint(old)
    new = replace(upgraded, later_steps=(Step(("date",)),))
    assert codec.decode(LaterSpec, codec.encode(new)) == new
    assert codec.decode(Spec, codec.encode(new)) == old
    assert codec.fingerprint(new) != codec.fingerprint(old)


async def test_instance_records_survive_a_restart(tmp_path):
    kept = InstanceRecord("kept", "cloud", "small", 0.5, 10.0)
    held = replace(kept, instance_id="i-1", intent=Intent.HOLD, host_key="ssh-ed25519 AAAA")
    gone = replace(kept, token="gone")
    with ThreadPoolExecutor(1) as executor:
        database = await Database.open(tmp_path / "queue.db", executor)
        records = await SqlRecords.open(database, "first")
        await asyncio.gather(*map(records.save, [kept, gone, held, replace(gone, gone_at=0.0)]))
        await database.close()
        with pytest.raises(StorageError, match="closed"):
            await records.save(kept)

        database = await Database.open(tmp_path / "queue.db", executor)
        records = await SqlRecords.open(database, "second")
        assert (records.instance_set_id, await records.live()) == ("first", [held])
        await database.close()
