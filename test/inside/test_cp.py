import io
import json
import os
import random

import pytest

from crunch_run import frames
from crunch_run.inside import copying
from crunch_run.protocol import Refused
from test.support.polling import until


def picture(top):
    def facts(path):
        found = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        return content, found.st_mode, found.st_uid, found.st_gid

    return {path.relative_to(top): facts(path) for path in [top, *top.rglob("*")]}


def test_cp_keeps_bytes_mode_and_owner_both_ways_with_a_result_for_each_file(site, tmp_path):
    tree = tmp_path / "tree"
    (tree / "sub" / "empty").mkdir(parents=True)
    (tree / "sub" / "big").write_bytes(random.Random(2).randbytes(3 * 2**20))
    for name, mode in (("-a 'b'\n", 0o640), (os.fsdecode(b"\xff"), 0o400), ("run", 0o755)):
        (tree / name).write_text("#!/bin/sh\necho ran\n")
        (tree / name).chmod(mode)
    (tree / "sub" / "link").symlink_to("../run")
    (tree / "sub").chmod(0o750)
    if os.geteuid() == 0:
        os.chown(tree / "sub" / "big", 1234, 4321)
    uuid = site.running("until [ -e tree/run ]; do sleep 0.05; done; tree/run; exec sleep 600")
    items = site.json("cp", tree, f"{uuid}:/work")["items"]
    assert {item["path"] for item in items} == {str(tree / path) for path in picture(tree)}
    assert all(item["owner_kept"] and not item["error"] for item in items)
    assert site.cli("cp", f"{uuid}:tree", tmp_path / "back").returncode == 0
    assert picture(tmp_path / "back") == picture(tree)
    until(lambda: site.log(uuid) == b"up\nran\n")


def test_a_containers_symlink_never_reaches_the_nodes_files(plain, tmp_path):
    outside, local = tmp_path / "outside", tmp_path / "local"
    outside.mkdir(), (local / "d").mkdir(parents=True)
    (outside / "private").write_text("private")
    (local / "d" / "private").write_text("planted")
    (local / "f").write_text("planted")
    uuid = plain.running()
    work = plain.work(uuid)
    (work / "d").symlink_to(outside)
    (work / "f").symlink_to(outside / "private")
    (work / "fine").write_text("fine")
    os.mkfifo(work / "fifo")

    done = plain.cli("cp", "--json", f"{uuid}:.", tmp_path / "got")
    failed = {item["path"] for item in json.loads(done.stdout)["items"] if item["error"]}
    assert (done.returncode, failed) == (1, {"./d", "./f", "./fifo"})
    assert os.listdir(tmp_path / "got") == ["fine"]
    for path, cause in (("d/private", b"is a symlink"), ("../pid", b"only the work directory")):
        done = plain.cli("cp", f"{uuid}:{path}", tmp_path / "stolen")
        assert done.returncode == 1 and cause in done.stderr
    assert not (tmp_path / "stolen").exists()
    assert plain.cli("cp", f"{local}/.", f"{uuid}:").returncode == 1
    assert (outside / "private").read_text() == "private"
    assert (work / "f").read_text() == "planted"


def entry(names, kind="file", **fields):
    base = {"mode": 0o644, "uid": os.getuid(), "gid": os.getgid(), "mtime_ns": 0, "target": ""}
    content = frames.pack({}, b"x") + frames.pack({}) if kind == "file" else b""
    return frames.pack({"names": names, "kind": kind, **base, **fields}) + content


def receive(folder, *pieces, end=b'{"done":true}\n'):
    stream = io.BytesIO(entry([], "directory", mode=0o755) + b"".join(pieces) + end)
    root = os.open(folder, os.O_RDONLY)
    try:
        return {r["path"]: r["error"] for r in copying.receive(root, ["top"], stream)}
    finally:
        os.close(root)


@pytest.mark.parametrize("names", [[".."], ["../x"], ["/x"], [""], ["a\0"], [1], "x", ["\ud800"]])
def test_a_name_from_the_other_side_is_not_trusted(tmp_path, names):
    with pytest.raises(Refused):
        receive(tmp_path, entry(names))
    assert [path.name for path in tmp_path.rglob("*")] == ["top"]


@pytest.mark.parametrize("target", ["/etc", "..", "../x", "here/../x"])
def test_a_symlink_that_leads_out_is_not_made(tmp_path, target):
    here = entry(["here"], "symlink", target=".")
    results = receive(tmp_path, here, entry(["out"], "symlink", target=target))
    assert "leads out" in results["out"] and os.listdir(tmp_path / "top") == ["here"]


def test_set_id_bits_are_dropped(tmp_path):
    receive(tmp_path, entry(["f"], mode=0o6755))
    assert (tmp_path / "top/f").stat().st_mode & 0o7777 == 0o755


def test_a_copy_that_breaks_off_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/f").write_text("old")
    with pytest.raises(Refused, match="broke off"):
        receive(tmp_path, entry(["f"]).removesuffix(b"{}\n"), end=b"")
    assert {path.name: path.read_text() for path in (tmp_path / "top").iterdir()} == {"f": "old"}
