"""Publishing as a user whom modes bind, which root is not."""

import errno
import os
import stat
import tempfile
import time
from pathlib import Path

import pytest

from crunch_run.frames import Frame
from dispatcher.storage.protocol import TransferFailed, WouldReplace
from dispatcher.trees.draft_tree import DraftTree

FILE, FOLDER, LOCKED = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFDIR | 0o555
NOBODY = 65534


@pytest.fixture
def results():
    me = os.geteuid()
    os.seteuid(me or NOBODY)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            yield Path(folder)
    finally:
        os.seteuid(me)


def publish(destination, modes):
    entries = [[name, mode, 0, 0] for name, mode in {"": FOLDER, **modes}.items()]
    draft = DraftTree(destination, "a")
    try:
        draft.begin(len(entries), 0)
        draft.take(Frame({"entries": entries}, b""))
        draft.seal()
        draft.publish()
    finally:
        draft.discard()


def test_a_read_only_directory_joins_those_that_are_there(results):
    publish(results, {"db": LOCKED, "db/index": FILE})
    assert (os.listdir(results), os.listdir(results / "db")) == (["db"], ["index"])
    assert (results / "db").stat().st_mode == LOCKED


def test_a_directory_that_cannot_be_written_stops_all_of_an_output(results):
    (results / "db").mkdir(0o555)
    with pytest.raises(TransferFailed, match="db' cannot be written"):
        publish(results, {"db": FOLDER, "db/index": FILE, **dict.fromkeys("abcxyz", FILE)})
    assert os.listdir(results) == ["db"]


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("call", ["rename", "fsync"])
def test_a_second_publish_goes_on_where_the_first_failed(results, monkeypatch, call, exists):
    def fail(*arguments, **options):
        raise OSError(errno.EIO, "Input/output error")

    out = results / "out"
    if exists:
        out.mkdir()
    draft = DraftTree(out, "a")
    draft.begin(3, 2)
    entries = [["", FOLDER, 0, 0], ["db", LOCKED, 0, 0], ["db/index", FILE, 2, 0]]
    draft.take(Frame({"entries": entries}, b"ok"))
    draft.seal()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, call, fail)
        draft.publish()
    draft.publish()
    assert (os.listdir(results), os.listdir(out)) == (["out"], ["db"])
    assert ((out / "db").stat().st_mode, (out / "db/index").read_bytes()) == (LOCKED, b"ok")


def sealed(destination, keep_before):
    draft = DraftTree(destination, "a", keep_before)
    draft.begin(3, 2)
    draft.take(
        Frame({"entries": [["", FOLDER, 0, 0], ["a", FILE, 1, 7], ["b", FILE, 1, 7]]}, b"ab")
    )
    draft.seal()
    return draft


def test_a_draft_that_must_replace_nothing_knows_the_half_that_it_published(results):
    began = time.time() - 1
    sealed(results, began).publish()
    (results / "b").unlink()
    sealed(results, began).publish()
    assert sorted(os.listdir(results)) == ["a", "b"]
    with pytest.raises(WouldReplace):
        sealed(results, time.time() + 1).publish()


def test_it_notices_a_file_that_came_while_it_was_fetched(results):
    draft = sealed(results, time.time() - 1)
    (results / "b").write_text("B")
    with pytest.raises(WouldReplace):
        draft.publish()
    draft.discard()
    assert (os.listdir(results), (results / "b").read_text()) == (["b"], "B")
