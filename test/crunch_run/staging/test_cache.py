import io
import os
from pathlib import Path

import pytest

from crunch_run.staging import cache, disk
from crunch_run.state.directory import Directory

DATA = b"reference" * 100


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_BYTES", 100)
    monkeypatch.setattr(cache.CachedInput, "_clone", lambda self, destination: False)
    directory = Directory(str(tmp_path))
    directory.prepare()
    return directory


def give(directory, attempt):
    """The attempt's file, and whether it had to cross to the node."""
    os.mkdir(directory.attempt(attempt))
    path = Path(directory.attempt(attempt), "ref")
    with cache.entry_for(directory, {"key": "k"}) as entry:
        if entry.whole and entry.give(attempt, str(path)):
            return path, False
        entry.clear()
        entry.fill([DATA])
        assert entry.give(attempt, str(path))
    return path, True


def forget(path):
    path.unlink()
    path.parent.rmdir()


def test_a_large_input_crosses_once_and_is_copied_only_for_a_second_user(directory):
    (first, crossed), (second, again) = give(directory, "a"), give(directory, "b")
    assert (crossed, again, first.stat().st_nlink, second.stat().st_nlink) == (True, False, 2, 1)
    first.write_bytes(b"changed")
    assert second.read_bytes() == DATA


def test_it_is_lent_again_once_its_borrower_is_gone(directory):
    forget(give(directory, "a")[0])
    path, crossed = give(directory, "b")
    assert (crossed, path.stat().st_nlink, path.read_bytes()) == (False, 2, DATA)


@pytest.mark.parametrize("still_running", [False, True])
def test_a_borrower_cannot_spoil_it_for_the_next(directory, still_running):
    path, _ = give(directory, "a")
    before = path.stat()
    path.write_bytes(DATA[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    if not still_running:
        forget(path)
    assert give(directory, "b")[0].read_bytes() == DATA


def test_what_a_borrower_appends_is_never_copied(directory):
    path, _ = give(directory, "a")
    os.truncate(path, 10 * len(DATA))
    copy = io.BytesIO()
    with cache.entry_for(directory, {"key": "k"}) as entry:
        entry._hash(copy)
    assert copy.getvalue() == DATA
    forget(path)
    assert give(directory, "b")[0].read_bytes() == DATA


def test_a_sweep_takes_what_is_abandoned_and_leaves_what_is_held(directory):
    staged = disk.staged(directory)
    held = disk.hold(f"{staged}/held")
    os.makedirs(f"{staged}/abandoned/sub")
    os.makedirs(f"{directory.path}/inputs/an-earlier-boot/cache/k")
    disk.sweep(directory)
    os.close(held)
    assert os.listdir(staged) == ["held"]
    assert len(os.listdir(f"{directory.path}/inputs")) == 1
