import os
from pathlib import Path

import pytest

from crunch_run import frames
from dispatcher.config.load import parse_config
from dispatcher.model.container import Attempt, Container
from dispatcher.model.files import Output
from dispatcher.scheduler.staging.outputs import OutputCollector
from dispatcher.scheduler.staging.stream import TransferStream
from dispatcher.storage.stores import Stores
from dispatcher.worker.node import NodeError
from test.support.world import sleeper

TOP = ["", 0o40755, 0, 0]


class Script:
    def __init__(self, *replies):
        self._replies = list(replies)

    async def read(self):
        return self._replies.pop(0) if self._replies else b""

    async def write(self, *data):
        pass


async def collect(root, entry, body, size=1):
    config = parse_config({"Dispatch": {"StorageRoots": [str(root)]}}, Path("/"))
    found = {"count": 2, "size": size, "skipped": [], "skipped_count": 0}
    sent = frames.pack({"entries": [TOP, entry]}, body)
    node = Script(frames.pack(found), sent, frames.pack({"end": True}))
    container = Container("c", 1, sleeper(0, outputs=(Output("d", f"{root}/out"),)), 0, "s")
    work = OutputCollector(Stores(lambda: config), container, Attempt("a1", "", "", "", 0, 0))
    await work.fetch_next(TransferStream(node, 60))
    await work.publish_next()


async def test_an_honest_archive_is_stored_without_its_setuid_bit(tmp_path):
    await collect(tmp_path, ["f", 0o104755, 1, 0], b"x")
    assert (tmp_path / "out/f").stat().st_mode == 0o100755


@pytest.mark.parametrize(
    ("entry", "body"),
    [
        (["../f", 0o100644, 1, 0], b"x"),
        (["/f", 0o100644, 1, 0], b"x"),
        (["f\0", 0o100644, 1, 0], b"x"),
        (["\ud800", 0o100644, 1, 0], b"x"),
        (["f", 0o120777, 1, 0], b"/"),
        (["f", 0o100644, 1, 10**30], b"x"),
        (["f", 0o100644, 1, 0], b""),
        (["f", 0o100644, 1, 0], b"xx"),
        (["f", 0o100644, 2, 0], b"xx"),
        (["f", 0o100644, 0, 0], b""),
        (["f", "mode", 1, 0], b"x"),
    ],
)
async def test_a_bad_archive_leaves_nothing(tmp_path, entry, body):
    with pytest.raises(NodeError, match="bad archive"):
        await collect(tmp_path, entry, body)
    assert not os.listdir(tmp_path)
