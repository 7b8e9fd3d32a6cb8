import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dispatcher.model.container import Stream
from dispatcher.model.errors import StorageError, StorageFull
from dispatcher.storage.logs import CHUNK_BYTES, FileLogs
from test.storage.tmpfs import run_on_small_disk

LONG = random.Random(0).randbytes(CHUNK_BYTES + 1)


@pytest.fixture
def logs(tmp_path):
    with ThreadPoolExecutor(2) as executor:
        yield FileLogs(tmp_path / "logs", executor)


async def read_all(logs, attempt_id, stream=Stream.STDOUT):
    data = b""
    while chunk := await logs.read(attempt_id, stream, len(data)):
        data += chunk
    return data


def files(directory):
    return [path.name for path in directory.rglob("*") if path.is_file()]


async def write(logs, attempt_id, *parts):
    size, _ = await logs.end(attempt_id, Stream.STDOUT, 0)
    for part in parts:
        await logs.append(attempt_id, Stream.STDOUT, size, part)
        size += len(part)


@pytest.mark.parametrize("parts", [[b"\0\xff\r\n"], [b"a", LONG, b"", LONG], [LONG, b"tail"]])
async def test_any_bytes_come_back(logs, tmp_path, parts):
    await write(logs, "a1", *parts)
    whole = b"".join(parts)
    assert await read_all(logs, "a1") == whole
    assert await logs.end("a1", Stream.STDOUT, 9) == (len(whole), whole[-9:])
    assert await read_all(logs, "a1", Stream.STDERR) == b""
    assert await logs.end("a1", Stream.STDERR, 9) == (0, b"")
    assert await logs.read("a1", Stream.STDOUT, 10**30) == b""
    assert files(tmp_path) == ["a1.stdout"]


async def test_the_last_bytes_sync_the_file_and_then_its_name(logs, tmp_path, monkeypatch):
    await write(logs, "a1", b"text")
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append(Path(f"/proc/self/fd/{fd}").resolve())
    )
    await logs.append("a1", Stream.STDOUT, 4, b"end", last=True)
    assert synced == [tmp_path / "logs/a1/a1.stdout", tmp_path / "logs/a1"]


@pytest.mark.parametrize("attempt_id", ["", "..", "../a", "a\n"])
async def test_an_id_is_never_a_path(logs, attempt_id):
    with pytest.raises(StorageError, match="not the id"):
        await logs.append(attempt_id, Stream.STDOUT, 0, b"text")


async def fill_the_disk(directory):
    logs = FileLogs(directory, ThreadPoolExecutor(1))
    with pytest.raises(StorageFull):
        await write(logs, "a1", *[LONG[:9999]] * 300)
    kept = await read_all(logs, "a1")
    assert len(kept) > 2**20 and kept == LONG[:9999] * (len(kept) // 9999)
    await write(logs, "b1", b"a short log still fits")
    with pytest.raises(StorageFull):
        await logs.append("a1", Stream.STDOUT, len(kept), LONG, last=True)
    await logs.append("a1", Stream.STDOUT, len(kept), b"mark", last=True)
    assert await read_all(logs, "a1") == kept + b"mark"


def test_a_long_log_leaves_room_for_others_and_keeps_no_half_of_a_write(tmp_path):
    run_on_small_disk(fill_the_disk, tmp_path)
