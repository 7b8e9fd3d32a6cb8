"""What must not replace a good save, nor harm a dispatcher or a node."""

import json
import stat
import sys

import pytest

from crunch_run.protocol import Refused
from crunch_run.staging import checkpoint
from crunch_run.staging.listing import TreeEntry
from crunch_run.staging.saves import frames_of
from test.scheduler.staging.test_checkpoints import at, checkpoint_of, contents
from test.support.polling import until


@pytest.mark.parametrize(
    ("rest", "hook"),
    [
        ("sleep 99", {}),
        ("sleep 99", {"timeout": 1}),
        ("false", {"mandatory": True}),
    ],
)
def test_what_a_hook_left_half_written_is_not_saved(site, data, rest, hook):
    site.run("echo good > ckpt", checkpoint=at(data))
    hooks = {"before_checkpoint": [{"command": ["sh", "-c", f"echo torn > ckpt; {rest}"], **hook}]}
    script = "sleep 99" if hook else "until grep -q torn ckpt; do sleep 0.1; done; false"
    done = site.run(script, checkpoint=at(data), hooks=hooks, timeout=1)
    assert contents(data) == [b"good\n"]
    assert "before_checkpoint" in done["checkpoint"]["error"]


def test_a_write_through_a_memory_map_is_saved_though_it_changes_no_time(site, data):
    program = f"""
import mmap, os, time
with open("ckpt", "w+b") as file:
    file.truncate(3)
    state = mmap.mmap(file.fileno(), 3)
state[:] = b"one"
open("ready", "w")
while not os.path.exists("{data}/go"):
    time.sleep(0.05)
state[:] = b"two"
"""
    hooks = {"before_checkpoint": [{"command": ["test", "-e", "ready"], "mandatory": True}]}
    spec = {"command": [sys.executable, "-c", program], "hooks": hooks}
    [container] = site.client.submit([spec | {"checkpoint": at(data / "c", every=2)}])
    until(lambda: checkpoint_of(site, container["uuid"])["saved"])
    (data / "go").touch()
    site.finished(container["uuid"])
    assert contents(data / "c") == [b"two"]


@pytest.mark.parametrize(
    "change",
    [
        {"saved_at": 1e300},
        {"saved_at": float("nan")},
        {"size_bytes": 10**400},
        {"container": "\x1b[2J\0"},
        {"version": "v" * 10_000},
        {"id": f"{'9' * 20}-000001-00000000"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_record_with_absurd_values_harms_only_its_own_container(own, change):
    own.run("echo good > ckpt", checkpoint=at(own.data))
    [path] = own.data.glob("*.json")
    record = json.loads(path.read_text())
    record["save"] |= change
    path.with_stem(record["save"]["id"]).write_text(json.dumps(record))
    done = own.run("echo more >> ckpt", checkpoint=at(own.data))
    assert "the save is damaged" in done["message"]


def test_a_save_whose_record_could_not_be_read_back_is_refused(site, data):
    site.run("mkdir ckpt; echo good > ckpt/a", checkpoint=at(data))
    program = """
import os
folder = b"/".join([b"ckpt", *[bytes([255]) * 250] * 12])
os.makedirs(folder)
for number in range(1000):
    open(b"%b/%d" % (folder, number), "w")
"""
    spec = {"command": [sys.executable, "-c", program], "checkpoint": at(data)}
    done = site.finished(site.client.submit([spec])[0]["uuid"])
    assert "names" in done["checkpoint"]["error"]
    assert contents(data) == [b"good\n"]


def test_a_restore_asks_for_room_before_it_repeats_a_file(tmp_path):
    digest = "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"
    (tmp_path / "blobs/rank").mkdir(parents=True)
    (tmp_path / "blobs/rank" / digest).write_text("a")
    entries = [(TreeEntry("", stat.S_IFDIR | 0o755, 0, 0), "")]
    entries += [(TreeEntry(name, stat.S_IFREG | 0o644, 0, 0), digest) for name in "abcd"]

    def refuse(size):
        raise Refused(f"no room for {size}")

    with pytest.raises(Refused, match="no room for 3"):
        checkpoint.restore(f"{tmp_path}/blobs", f"{tmp_path}/ckpt", frames_of(entries), refuse)
    assert not (tmp_path / "ckpt").exists()


def test_a_retry_whose_save_has_vanished_does_not_start_over(site, data):
    """It would go on to replace the good save, if that lies on a disk that is only unmounted."""
    script = (
        f"[ -e {data}/away ] && exit; "
        f"[ -e ckpt ] && {{ mv {data}/c {data}/away; rm ckpt; exit 1; }}; echo 1 > ckpt; exit 1"
    )
    done = site.run(script, checkpoint=at(data / "c"), retries=2)
    assert (done["outcome"], len(done["attempts"])) == ("staging_failed", 3)
    assert "is gone" in done["message"]
