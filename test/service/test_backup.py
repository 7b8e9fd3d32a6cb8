import json
import random
import signal
import sqlite3
import zipfile
from contextlib import closing

import pytest

from dispatcher.config.load import parse_config
from dispatcher.model.errors import Conflict, DispatchError, InvalidInput, NotFound, StorageError
from dispatcher.queue.sql import offline
from dispatcher.service import backup, state_dir
from dispatcher.service.stores import database_place, open_database
from test.queue.support import Store, run, spec
from test.support.daemon import gate
from test.support.polling import until

FILES = {"ssh_key": b"key", "static/lab/one.json": b"{}", "logs/ab/00ab.stdout": b"\0\xff" * 50}


def config_in(folder, queue="sqlite"):
    return parse_config({"Dispatch": {"StateDir": "state", "Queue": queue}}, folder)


def back_up(config, target, with_logs=True, overwrite=False):
    return backup.back_up(config, target, with_logs=with_logs, overwrite=overwrite)


def restore(config, source, overwrite=False):
    return backup.restore(config, source, overwrite=overwrite)


def rows(config):
    with offline.snapshot(database_place(config)) as (connection, _):
        tables = (table for table in offline.tables(connection) if table != "settings")
        return {table: sorted(map(repr, offline.read_table(connection, table))) for table in tables}


def files(config):
    top = config.dispatch.state_dir
    found = (path for path in top.rglob("*") if path.is_file() and path.name != "lock")
    return {path.relative_to(top).as_posix(): path.read_bytes() for path in found}


@pytest.fixture
async def old(tmp_path):
    config = config_in(tmp_path / "old")
    store = await Store(database_place(config)).open()
    odd = "\udcff\0é\\u0041'%"
    done, _ = await store.queue.submit([spec(odd), spec()], idempotency_key=odd)
    await run(store.queue, done)
    await store.close()
    for name, content in (FILES | {"logs/incoming/draft": b"half"}).items():
        path = config.dispatch.state_dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return config


@pytest.fixture
def saved(old, tmp_path):
    back_up(old, tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


@pytest.fixture
def new(tmp_path):
    return config_in(tmp_path / "new")


def test_a_live_queue_is_backed_up_and_what_started_since_is_adopted(own_daemon, tmp_path):
    daemon, client = own_daemon, own_daemon.client
    script = f"echo ran >> {tmp_path}/runs; {gate(tmp_path / 'go')}; echo done; exit 3"
    [held] = client.submit([{"command": ["sh", "-c", script], "priority": 0}])
    uuid, file = held["uuid"], tmp_path / "backup.zip"
    assert daemon.json("backup", file)["containers"] == 1
    client.update(uuid, {"priority": 1})
    [later] = client.submit([{"command": ["sh", "-c", gate(tmp_path / "go")]}])
    until(lambda: client.page(state="Running")["total"] == 2)
    assert client.call("GET", "/api/v1/check") == {"ok": True, "items": []}
    with pytest.raises(Conflict, match="a dispatcher is using"):
        restore(config_in(tmp_path), file, overwrite=True)

    daemon.stop(signal.SIGKILL)
    assert daemon.json("restore", "--force", file)["replaced"]
    daemon.start()
    client = daemon.client
    until(lambda: client.get(uuid)["state"] == "Running")
    checked = daemon.cli("check", "--fix", text=True)
    assert checked.returncode == 1
    assert later["uuid"] in checked.stdout and "1 difference left" in checked.stdout
    (tmp_path / "go").touch()
    until(lambda: client.get(uuid)["exit_code"] == 3)
    assert b"".join(client.log(uuid, "stdout", 1)) == b"done\n"
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_everything_comes_back_and_only_its_owner_can_read_it(old, saved, new):
    contents, replaced = restore(new, saved)
    assert (contents.containers, contents.logs, replaced) == (2, 1, None)
    assert files(new).keys() == {*FILES, "queue.db"} and FILES.items() <= files(new).items()
    assert not any(p.stat().st_mode & 0o077 for p in [saved, *new.dispatch.state_dir.rglob("*")])
    assert rows(new) == rows(old)


def test_logs_can_be_left_out(old, new, tmp_path):
    back_up(old, tmp_path / "small.zip", with_logs=False)
    restore(new, tmp_path / "small.zip")
    assert files(new).keys() == {"queue.db", "ssh_key", "static/lab/one.json"}


def test_a_backup_shows_one_moment(old, new, tmp_path, monkeypatch):
    before, read = rows(old), offline.read_table

    def read_then_change(connection, table):
        yield from read(connection, table)
        with closing(sqlite3.connect(database_place(old))) as other, other:
            other.execute("DELETE FROM submissions")

    with monkeypatch.context() as patch:
        patch.setattr(offline, "read_table", read_then_change)
        back_up(old, tmp_path / "backup.zip")
    restore(new, tmp_path / "backup.zip")
    assert rows(new) == before != rows(old)


def test_a_backup_that_fails_leaves_the_last_one_and_nothing_else(old, saved, new, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    with pytest.raises(Conflict, match="--force"):
        back_up(old, saved)
    with pytest.raises(NotFound, match="no queue"):
        back_up(new, saved, overwrite=True)
    with pytest.raises(InvalidInput, match="outside"):
        back_up(old, database_place(old), overwrite=True)
    monkeypatch.setattr(backup, "_add_rows", full)
    with pytest.raises(StorageError, match=r"backup\.zip: .*No space"):
        back_up(old, saved, overwrite=True)
    assert saved.read_bytes() == before
    assert sorted(path.name for path in saved.parent.iterdir()) == ["backup.zip", "old"]


def test_nothing_is_overwritten_unasked_and_what_is_replaced_is_kept(old, saved):
    database_place(old).write_bytes(b"damaged")
    (old.dispatch.state_dir / "static/lab/two.json").write_text("{}")
    before = files(old)
    with pytest.raises(Conflict, match=r"static, .*queue\.db.*--force"):
        restore(old, saved)
    assert files(old) == before
    _, kept = restore(old, saved, overwrite=True)
    assert (kept / "queue.db").read_bytes() == b"damaged"
    assert "static/lab/two.json" not in files(old) and len(rows(old)["containers"]) == 2


def test_a_damaged_backup_is_refused_or_the_damage_was_harmless(old, saved, tmp_path):
    whole, rng, wanted, refused = saved.read_bytes(), random.Random(1), rows(old), 0
    for n in range(30):
        spoiled, at = bytearray(whole), rng.randrange(len(whole))
        spoiled[at] ^= 1 << rng.randrange(8)
        saved.write_bytes(spoiled[:at] if n % 5 == 0 else spoiled)
        new = config_in(tmp_path / str(n))
        try:
            restore(new, saved)
        except DispatchError as error:
            assert str(saved) in str(error) and files(new) == {}
            refused += 1
        else:
            assert FILES.items() <= files(new).items() and rows(new) == wanted
    assert refused > 15


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("manifest.json", lambda n, data: (n, json.dumps({"format": 2})), "newer"),
        ("manifest.json", lambda n, data: (n, data.replace(b'"000', b'"999')), "newer"),
        ("state/ssh_key", lambda n, data: ("state/static/../x.json", data), "does not belong"),
        ("tables/containers.jsonl", lambda n, data: (n, b""), "number of rows"),
        ("tables/containers.jsonl", lambda n, data: (n, data * 2), "number of rows"),
    ],
)
def test_a_newer_or_altered_backup_replaces_nothing(old, saved, member, change, cause):
    with zipfile.ZipFile(saved) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    with zipfile.ZipFile(saved, "w") as zipped:
        for name, data in members.items():
            zipped.writestr(*(change(name, data) if name == member else (name, data)))
    before = files(old)
    with pytest.raises(InvalidInput, match=cause):
        restore(old, saved, overwrite=True)
    assert files(old) == before


async def test_a_restore_that_was_cut_off_is_not_served(old, saved, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(backup, "_move_in", lambda *_: 1 / 0)
        restore(old, saved, overwrite=True)
    with pytest.raises(StorageError, match="did not finish"):
        async with open_database(old):
            pass
    restore(old, saved, overwrite=True)
    state_dir.require_whole(old.dispatch.state_dir)
    assert len(rows(old)["containers"]) == 2


@pytest.mark.parametrize("cause", ["damaged", "newer"])
async def test_a_large_database_is_refused_untouched_and_points_to_restore(old, tmp_path, cause):
    path = database_place(old)
    with closing(sqlite3.connect(path)) as connection, connection:
        padding = [(f"gone-{n}", "x" * 2000) for n in range(20_000)]
        connection.executemany("INSERT INTO instances VALUES (?, 1, ?)", padding)
        if cause == "newer":
            connection.execute("UPDATE alembic_version SET version_num = '9999'")
    assert path.stat().st_size > 36 * 2**20
    with path.open("r+b") as file:
        file.seek(30 * 2**20)
        file.write(b"garbage!" * 512 if cause == "damaged" else b"")
    before = path.read_bytes()
    with pytest.raises(StorageError, match=f"{path}.*{cause}.*crunch-dispatch restore"):
        async with open_database(old):
            pass
    with pytest.raises(StorageError, match=cause):
        back_up(old, tmp_path / "backup.zip")
    assert path.read_bytes() == before
