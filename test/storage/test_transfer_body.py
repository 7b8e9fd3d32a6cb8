import stat
from contextlib import closing

import pytest

from crunch_run import frames
from crunch_run.protocol import Refused
from dispatcher.storage.protocol import TransferFailed
from dispatcher.trees.body import BodyReceiver, Expected

FILE, FOLDER, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777
GOOD = [["", FOLDER, 0, 0], ["a.txt", FILE, 1, 0]]


def land(destination, entries, cut=None):
    size = sum(entry[2] for entry in entries)
    body = frames.pack({"count": len(entries), "size": size})
    body += frames.pack({"entries": entries}, b"x" * size)
    with closing(BodyReceiver(destination, Expected(["*.txt", "*/*.txt"]))) as receiver:
        receiver.feed(body[:cut])
        receiver.commit()


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/a.txt").write_text("old")
    (tmp_path / "home/link").symlink_to(tmp_path)
    return tmp_path / "home"


def test_what_was_asked_for_lands(home):
    land(home, GOOD)
    assert (home / "a.txt").read_text() == "x"


@pytest.mark.parametrize(
    "more, cut",
    [
        ([["../b.txt", FILE, 1, 0]], None),
        ([["b.txt", LINK, 1, 0]], None),
        ([[".bashrc", FILE, 1, 0]], None),
        ([["link", FOLDER, 0, 0], ["link/b.txt", FILE, 1, 0]], None),
        ([["b.txt", FILE, 5, 0]], -1),
        ([], 3),
    ],
)
def test_a_bad_body_changes_nothing(home, tmp_path, more, cut):
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises((Refused, TransferFailed)):
        land(home, GOOD + more, cut)
    assert (sorted(tmp_path.rglob("*")), (home / "a.txt").read_text()) == (before, "old")
