import json
import os
import random
import signal
import socket
import threading
from contextlib import contextmanager, nullcontext, suppress

import psycopg
import pytest

from dispatcher.config.dump import dump_config
from dispatcher.config.load import load_config
from dispatcher.model.errors import Deposed, DispatchError, InvalidInput, StorageError
from dispatcher.queue.sql.database import Database
from dispatcher.queue.sql.postgres import session
from test.queue.conftest import postgres_only
from test.queue.support import InlineExecutor, Store, spec


@contextmanager
def relay(port):
    """Passes connections on. Once `cut` is set, it breaks the next that sends a COMMIT."""
    listener, cut = socket.create_server(("127.0.0.1", 0)), []

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                if b"COMMIT\0" in data and data[:1] == b"Q" and cut:
                    lost = cut.pop()
                    source.shutdown(socket.SHUT_RDWR)
                    if lost == "request":
                        return  # The server is left with its transaction open.
                    target.sendall(data)
                    return
                target.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(("127.0.0.1", port))
                sockets.extend([client, server])
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    sockets = [listener]
    threading.Thread(target=accept, daemon=True).start()
    try:
        yield listener.getsockname()[1], cut
    finally:
        for each in sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


@pytest.mark.real
@pytest.mark.parametrize(("lost", "names"), [("reply", ["a", "b", "c"]), ("request", ["a", "c"])])
async def test_an_unanswered_commit_is_settled_before_anyone_is_told(postgres, lost, names):
    with relay(postgres.port) as (port, cut):
        store = await Store(
            postgres.new_database().replace(f":{postgres.port}/", f":{port}/")
        ).open()
        await store.queue.submit([spec("a")])
        cut.append(lost)
        with pytest.raises(StorageError) if lost == "request" else nullcontext():
            await store.queue.submit([spec("b")])
        assert not cut
        await store.queue.submit([spec("c")])
        assert [c.spec.name for c in store.queue.unfinished.values()] == names
        assert (await store.second_queue()).unfinished == store.queue.unfinished
        await store.close()


@pytest.mark.real
@postgres_only
async def test_a_server_that_hangs_is_given_up_on(place, monkeypatch):
    store = await Store(place).open()
    [(backend,)] = await store.sql("SELECT pg_backend_pid()")
    raw = await store.database.transact(session._raw)
    monkeypatch.setattr(raw, "deadline_s", 0.3)
    os.kill(backend, signal.SIGSTOP)
    try:
        with pytest.raises(StorageError, match="did not answer in time"):
            await store.queue.submit([spec()])
    finally:
        os.kill(backend, signal.SIGCONT)
    assert await store.queue.submit([spec()])
    await store.close()


@pytest.mark.real
@postgres_only
async def test_a_database_that_has_lost_commits_is_read_afresh(store, queue, place):
    [(backend, before)] = await store.sql(
        "SELECT pg_backend_pid(), value FROM settings WHERE name = 'last_write'"
    )
    await queue.submit([spec()])
    with psycopg.connect(place) as admin:
        admin.execute("UPDATE settings SET value = %s WHERE name = 'last_write'", [before])
        admin.execute("SELECT pg_terminate_backend(%s, 30000)", [backend])
    with pytest.raises(Deposed, match="lost commits"):
        await queue.submit([spec()])


@pytest.mark.real
@postgres_only
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "'9999', from a newer"),
        ("DROP TABLE alembic_version", "not a crunch-dispatch database"),
        ("DROP TABLE instances", "damaged .*instances"),
    ],
)
async def test_a_newer_or_damaged_database_is_refused_by_name(store, postgres, spoil, cause):
    await store.sql(spoil)
    await store.close()
    with pytest.raises(StorageError, match=cause) as refusal:
        await store.open()
    assert f"postgresql://crunch@127.0.0.1:{postgres.port}/postgres " in str(refusal.value)


@pytest.mark.real
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://crunch:hunter2@127.0.0.1:{}/postgres",
        "postgresql://crunch@127.0.0.1:{}/postgres?password=hunter2",
        "postgresql://crunch:hunter2@127.0.0.1:{}/postgres?nonsense=1",
    ],
)
async def test_a_refused_login_does_not_show_the_password(postgres, url):
    with pytest.raises(DispatchError, match=r"authentication failed|libpq") as refusal:
        await Database.open(url.format(postgres.port), InlineExecutor())
    assert "hunter2" not in str(refusal.value)


def config_with(tmp_path, queue):
    (tmp_path / "c.json").write_text(json.dumps({"Dispatch": {"Queue": queue}}))
    return load_config(tmp_path / "c.json")


@pytest.mark.parametrize(
    "url", ["postgres://u:hunter2@a:1,b/q", "postgresql:///q?password=hunter2"]
)
def test_a_dump_does_not_show_the_password(tmp_path, url):
    config = config_with(tmp_path, url)
    assert "hunter2" in config.dispatch.queue
    assert "hunter2" not in f"{dump_config(config)} {config!r}"


@pytest.mark.parametrize("login", ["u:a@hunter2@h", "u:a/hunter2@h", "u:a?hunter2@h", "u:hunter2"])
def test_an_unescaped_password_is_refused_unseen(tmp_path, login):
    with pytest.raises(InvalidInput, match=r"Dispatch\.Queue: must be sqlite") as refusal:
        config_with(tmp_path, f"postgresql://{login}/q")
    assert "hunter2" not in str(refusal.value)


async def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setattr("dispatcher.queue.sql.database.find_spec", lambda name: None)
    with pytest.raises(InvalidInput, match=r"pip install 'crunch-dispatch\[postgres\]'"):
        await Database.open("postgresql://127.0.0.1:1/q", InlineExecutor())


async def test_the_longest_name_fits_an_index(queue):
    rng = random.Random(1)
    text = "".join(chr(rng.randrange(0x10000, 0x110000)) for _ in range(4096))
    await queue.submit([spec(text), spec(text[:-1])])
    assert (await queue.reader.search(name=text)).total == 1
