"""Versions of local files, which tell of a change with no contents read."""

import os
import stat
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from crunch_run.frames import Frame
from dispatcher.config.load import parse_config
from dispatcher.model.container import ADMIN, Container
from dispatcher.model.files import Collected, Input, digest_of
from dispatcher.scheduler.staging.versions import FileVersions
from dispatcher.storage.protocol import versions_in
from dispatcher.storage.stores import Stores
from test.scheduler.staging.conftest import fill
from test.support.world import sleeper


@pytest.fixture
def stores(tmp_path):
    config = parse_config({"Dispatch": {"StorageRoots": [str(tmp_path)]}}, Path("/"))
    stores = Stores(lambda: config)
    yield stores
    stores.close()


async def staged(stores, url):
    """Reads it as staging does, and returns its digest."""

    async def read(frames, *details):
        async for _ in frames:
            pass

    parts = await (await stores.locate(url, ADMIN, writing=False)).input_parts("")
    for part in parts:
        await part.send(SimpleNamespace(archive=read))
    return digest_of(versions_in(parts))


def rewrite_unseen(folder):
    before = (folder / "f").stat()
    (folder / "f").write_bytes(b"two")
    os.utime(folder / "f", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change", [rewrite_unseen, lambda top: (top / "g").touch(), lambda top: (top / "d").mkdir()]
)
async def test_an_input_has_the_digest_that_was_staged_until_it_changes(stores, tmp_path, change):
    folder = fill(tmp_path / "in", {"f": b"one"})
    inputs = Input("in", str(folder)), Input("closed", "/outside")
    containers = [Container("c", 1, sleeper(0, inputs=inputs), 0, "s")]
    versions, digest = FileVersions(stores, None), await staged(stores, str(folder))
    fill(folder, {".crunch-failed/c/f": b"bad"})
    assert await versions.of_inputs(containers) == [(digest, None)]
    change(folder)
    assert (await versions.of_inputs(containers))[0][0] not in (digest, None)


async def test_a_file_is_read_only_once_a_rewrite_would_change_its_version(
    stores, tmp_path, monkeypatch
):
    monkeypatch.setattr("dispatcher.trees.versions.TICK_S", 0.5)
    await staged(stores, str(fill(tmp_path, {"f": b"one"}) / "f"))
    assert time.time() - (tmp_path / "f").stat().st_ctime >= 0.49


async def test_an_output_is_as_it_was_left_whatever_else_comes_beside_it(stores, tmp_path):
    url, folder = f"{tmp_path}/out", stat.S_IFDIR | 0o755
    entries = [["", folder, 0, 0], ["d", folder, 0, 0], ["f", stat.S_IFREG | 0o644, 3, 0]]
    frame = Frame({"entries": entries}, b"one")
    draft = (await stores.locate(url, ADMIN, writing=True)).draft("a")
    await draft.fill(SimpleNamespace(count=3, size=3, archive=lambda take: take(frame)))
    manifest = await draft.publish()
    output = Collected("out", url, 1, 3, version=digest_of(manifest), is_directory=True)
    read = AsyncMock(return_value={output.version: manifest})
    versions = FileVersions(stores, SimpleNamespace(manifests=SimpleNamespace(read=read)))

    async def difference(output=output):
        return (await versions.differences([(ADMIN, output)]))[0]

    fill(tmp_path, {"out/other": b""})
    assert await difference() is None
    assert "not on record" in await difference(Collected("out", url, 1, 3))
    (tmp_path / "out/f").write_bytes(b"two")
    assert await difference() == f"'{url}/f' has changed"
    (tmp_path / "out/d").rmdir()
    assert await difference() == f"'{url}/d' is gone"


async def test_a_folder_that_many_containers_share_is_digested_once(stores, tmp_path, monkeypatch):
    """That is done on the event loop, and takes time for each file."""
    digest = Mock(side_effect=digest_of)
    monkeypatch.setattr("dispatcher.scheduler.staging.versions.digest_of", digest)
    spec = sleeper(1, inputs=(Input("in", str(fill(tmp_path / "in", {"a": b""}))),))
    containers = [SimpleNamespace(owner=ADMIN, spec=spec)] * 10
    assert len(set(await FileVersions(stores, AsyncMock()).of_inputs(containers))) == 1
    assert digest.call_count == 1
